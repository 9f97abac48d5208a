"""This lists the package's folders, which pyproject.toml cannot find when the root is the package itself."""

from setuptools import find_packages, setup

folders = find_packages(exclude=["tests", "tests.*", "benchmarks", "benchmarks.*"])
# The script's name keeps this file out of the wheel.
setup(packages=["glyphsafe", *(f"glyphsafe.{folder}" for folder in folders)], script_name=__file__)
