"""Describes the public surface as JSON, and lists the ways in which a newer one breaks an older one."""

import dataclasses
import inspect

import click

import glyphsafe
from glyphsafe.cli import main
from glyphsafe.training import miniature

REQUIRED = "<required>"
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def python_surface():
    """Describe the names in `__all__`, the objects that they return, and the keywords of `evaluate`."""
    verdict = glyphsafe.Detector(glyphsafe.Policy(block=["acme"]), classifier="none").check("acme")
    named = {name: getattr(glyphsafe, name) for name in glyphsafe.__all__} | {
        "a verdict": type(verdict),
        "a finding": type(verdict.findings[0]),
        "evaluate's options": inspect.getmodule(glyphsafe.evaluate).Options,
    }
    surface = {name: _class(it) if inspect.isclass(it) else _function(it) for name, it in named.items()}
    surface["evaluate's options"] = {"parameters": surface["evaluate's options"]["parameters"]}
    return surface


def command_surface():
    """Describe every command's flags and arguments."""
    commands = {"": main, **main.commands, "python -m glyphsafe.training.miniature": miniature.main}
    return {name: _command(command) for name, command in commands.items()}


def node_surface(object_info):
    """Describe the nodes, from what a ComfyUI server answers at /object_info."""
    return {name: _node(node) for name, node in object_info.items() if name.startswith("Glyphsafe")}


def breaks(old, new, path=""):
    """Yield a line for each part of `old` that `new` lacks or has changed. Additions are allowed."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key in new:
                yield from breaks(old[key], new[key], f"{path}/{key}")
            else:
                yield f"{path}/{key} is gone"
        for key in new.keys() - old.keys() if path.endswith("/parameters") else ():
            if new[key]["default"] == REQUIRED:
                yield f"{path}/{key} is new, and has no default"
    elif not _still_serves(path.rpartition("/")[2], old, new):
        yield f"{path} was {old!r}, and is {new!r}"


def _still_serves(key, old, new):
    if key in ("choices", "spellings", "bases"):
        return set(old) <= set(new)
    if key == "default" and old == REQUIRED:
        return True
    if key == "default" and (old, new) == ("'refine'", "None"):
        # The method is chosen for the base. test_default_method.py holds the calls that still mean refine.
        return True
    if key == "default" and (old, new) == ("'standard'", "'release'"):
        # release stops drawing once the bar is decided. A folder that was measured in full still resumes.
        return True
    if key in ("order", "outputs"):
        return new[: len(old)] == old
    if key in ("min", "max") and old is not None:
        return new is None or (new <= old if key == "min" else new >= old)
    return old == new


def _function(function):
    parameters = inspect.signature(function).parameters.values()
    return {
        "order": [each.name for each in parameters if each.kind.name in BY_POSITION],
        "parameters": {
            each.name: {
                "kind": each.kind.name,
                "default": REQUIRED
                if each.default is each.empty and not each.kind.name.startswith("VAR")
                else repr(each.default),
            }
            for each in parameters
        },
    }


def _class(kind):
    members = {
        name: _function(getattr(kind, name)) if callable(getattr(kind, name)) else "attribute"
        for name in vars(kind)
        if not name.startswith("_")
    }
    if dataclasses.is_dataclass(kind):
        members |= {field.name: "attribute" for field in dataclasses.fields(kind)}
    constructor = {} if issubclass(kind, Exception) else _function(kind)
    return {"bases": [base.__name__ for base in kind.__mro__[1:]], "members": members, **constructor}


def _command(command):
    parameters = {}
    for parameter in command.params:
        info = parameter.to_info_dict()
        kind = info["type"]
        parameters[parameter.opts[0]] = {
            "spellings": [*info["opts"], *info["secondary_opts"]],
            "default": REQUIRED if info["required"] else repr(info["default"]),
            "type": kind["name"],
            **{key: info.get(key) for key in ("nargs", "multiple", "is_flag")},
            **{key: kind[key] for key in ("min", "max", "case_sensitive") if key in kind},
            **({"choices": list(kind["choices"])} if "choices" in kind else {}),
        }
    order = [parameter.name for parameter in command.params if isinstance(parameter, click.Argument)]
    return {"order": order, "parameters": parameters}


def _node(node):
    parameters = {}
    for group in ("required", "optional"):
        for name, (kind, options) in node["input"].get(group, {}).items():
            # The editor fills in a default, but the API refuses a saved graph that lacks a required input.
            parameters[name] = {
                "type": kind,
                "default": REQUIRED if group == "required" else None,
                "in the editor": options.get("default"),
                **{key: options[key] for key in ("min", "max", "forceInput") if key in options},
                **({"choices": _fixed(options["options"])} if kind == "COMBO" else {}),
            }
    outputs = list(map(list, zip(node["output"], node["output_name"], node["output_is_list"], strict=True)))
    return {"order": list(parameters), "parameters": parameters, "outputs": outputs}


def _fixed(choices):
    """Leave out the files that happen to be on the server."""
    return [choice for choice in choices if not choice.endswith(".safetensors")]
