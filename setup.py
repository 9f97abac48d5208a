"""This lists the package's folders, which pyproject.toml cannot find when the root is the package itself."""

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py


class WithoutScripts(build_py):
    """This keeps the scripts beside the package's own modules out of the wheel."""

    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        found = super().find_package_modules(package, package_dir)
        return [each for each in found if each[:2] not in (("glyphsafe", "setup"), ("glyphsafe", "install"))]


folders = find_packages()  # tests/, benchmarks/ and tools/ have no __init__.py, so they stay out
setup(
    packages=["glyphsafe", *(f"glyphsafe.{folder}" for folder in folders)],
    cmdclass={"build_py": WithoutScripts},
)
