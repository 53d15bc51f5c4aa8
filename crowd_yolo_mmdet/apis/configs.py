"""Loads configs, and finds the components in them by class."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from mmdet import registry
from mmengine import Config
from mmengine.utils import get_object_from_string

from ..errors import InputError

LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")
UPSTREAM_PREFIX = "mmdet::"
_UPSTREAM_SCOPES = ("", "mmdet", "mmcv", "mmengine")
_REGISTRIES = (
    registry.MODELS,
    registry.TRANSFORMS,
    registry.DATASETS,
    registry.DATA_SAMPLERS,
    registry.METRICS,
    registry.HOOKS,
    registry.LOOPS,
    registry.OPTIMIZERS,
    registry.OPTIM_WRAPPERS,
    registry.PARAM_SCHEDULERS,
    registry.TASK_UTILS,
)


def get_builtin_configs() -> dict[str, Path]:
    """Return the built-in configs by name. They are inside an installed package, and beside it in a checkout."""
    package = Path(str(files("crowd_yolo_mmdet")))
    directory = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted([*directory.glob("*.py"), *directory.glob("compose/*.py")])}


def get_upstream_config_directory() -> Path:
    """Return the directory of the configs that the mmdet package ships."""
    return Path(str(files("mmdet")), ".mim", "configs")


def _find_config_file(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    if name.startswith(UPSTREAM_PREFIX):
        path = get_upstream_config_directory() / name.removeprefix(UPSTREAM_PREFIX)
        if not path.is_file():
            raise InputError(f"{name}: no such config file in {get_upstream_config_directory()}")
        return path
    builtin = get_builtin_configs()
    if (stem := name.removeprefix("compose/").removesuffix(".py")) not in builtin:
        raise InputError(f"{name}: no such config file. The built-in ones are {', '.join(builtin)}")
    return builtin[stem]


def _find_missing_module(error: BaseException | None) -> str | None:
    """Return the module name of the ModuleNotFoundError that caused `error`. MMEngine re-raises it twice."""
    while error is not None and not isinstance(error, ModuleNotFoundError):
        error = error.__context__
    return error.name if error else None


def load_config(name: str | Path, options: Mapping[str, Any] | None = None) -> Config:
    """Read a config and merge `options` into it.

    Args:
        name: A file, the name of a built-in config, or `mmdet::` and a path below MMDetection's `configs`.
        options: Values by dotted key.
    """
    path = _find_config_file(str(name))
    try:
        cfg = Config.fromfile(path)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: this config, or one in its _base_, is not UTF-8. Save it as UTF-8") from error
    except SyntaxError as error:
        raise InputError(f"{path}: this config, or one in its _base_, is not valid Python: {error}") from error
    except ImportError as error:
        missing = _find_missing_module(error)
        cause = f"it needs the Python package {missing}, which is not installed" if missing else error
        raise InputError(f"{path}: {cause}") from error
    cfg.merge_from_dict(dict(options or {}))
    for loader in filter(None, map(cfg.get, LOADERS)):
        if not loader.get("num_workers"):  # torch rejects persistent_workers without workers
            loader["persistent_workers"] = False
    for config in iter_dicts(dict(cfg)):  # the registry would import these too, but only when it builds them
        if isinstance(dotted := config.get("type"), str) and dotted.rpartition(".")[0] not in _UPSTREAM_SCOPES:
            with suppress(ImportError):
                get_object_from_string(dotted)
    return cfg


def iter_dicts(value: Any) -> Iterator[dict]:
    """Yield every dict nested in `value`, parents first."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for child in value:
            yield from iter_dicts(child)


def resolve_class(config: Mapping[str, Any]) -> type | None:
    """Return the class that `config["type"]` names, or None if it is unknown.

    Unlike `Registry.get`, this never imports a module that the config names, so it is safe on stored model configs.
    """
    name = config.get("type")
    if not isinstance(name, str):
        return name if isinstance(name, type) else None
    scope, _, key = name.rpartition(".")
    candidates = [getattr(sys.modules.get(scope), "__dict__", {}).get(key)]
    for node in _REGISTRIES if scope in _UPSTREAM_SCOPES else ():
        node.import_from_location()
        candidates += [node.module_dict.get(key), node.parent.module_dict.get(key)]
    return next((candidate for candidate in candidates if isinstance(candidate, type)), None)


def is_config_of(config: Mapping[str, Any] | None, classes: type | tuple[type, ...]) -> bool:
    """Return whether `config` builds one of `classes`, or a subclass."""
    resolved = resolve_class(config) if config else None
    return resolved is not None and issubclass(resolved, classes)


def find_configs_by_type(value: Any, classes: type | tuple[type, ...]) -> list[dict]:
    """Return the dicts nested in `value` that build one of `classes`, or a subclass."""
    return [config for config in iter_dicts(value) if is_config_of(config, classes)]
