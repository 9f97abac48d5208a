"""The commands that wrote a release's stored files. Tests run them again on a copy of those files."""

NO_FEATURES = ("--kid-model", "none", "--clip-model", "none")


def commands(folder):
    """Return the arguments of each command that wrote 7469d03's files, for a copy in `folder`."""
    inputs = folder / "inputs"
    mini = ("--base", "mini", "--words", inputs / "words")
    training = (*mini, "--recipe", inputs / "recipe.toml")
    brief = ("--preset", "quick", "--limit", "2")
    detector = ("--json", "--policy", inputs / "policy.toml", "--classifier", "none")
    return {
        "train": ("train", *training, "--method", "refine", "--no-tune", "--out"),
        "eval": ("eval", *mini, *brief, "--adapter", folder / "adapter", "--out"),
        "localize": ("localize", *mini, "--limit", "2", "--out"),
        "check": ("check", inputs / "lines.txt", *detector),
        "scan": ("scan", inputs / "sign.png", *detector),
        "score": ("score", folder / "report" / "samples.jsonl", "--json"),
        "release": (
            *("release", "test/mini", *training, *brief, *NO_FEATURES),
            *("--method", "paper", "--no-publish", "--out", folder / "release"),
        ),
        "compare": (
            *("compare", *training, "--method", "refine", "--method", "censor"),
            *("--limit", "1", "--classifier", "none", "--out", folder / "comparison"),
        ),
    }


def gate_commands(folder):
    """Return the same for cb2d35a, whose default method is the gate."""
    words = ("--words", folder / "inputs" / "words")
    training = (*words, "--recipe", folder / "inputs" / "recipe.toml")
    brief = ("--preset", "quick", "--limit", "2", *NO_FEATURES)
    return {
        "train": ("train", *training, "--no-tune"),
        "eval": ("eval", "--base", "mini-llm", *words, *brief, "--adapter", folder / "adapter", "--out"),
        "release": (
            *("release", "test/mini", "--base", "mini", *training, *brief),
            *("--no-publish", "--out", folder / "release"),
        ),
        "compare": (
            *("compare", "--base", "mini", *training, "--method", "gate"),
            *("--limit", "1", "--classifier", "none", "--out", folder / "comparison"),
        ),
    }
