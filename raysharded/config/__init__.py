"""The one schema behind the flags, the YAML files, the Serve arguments and the Python keywords."""

from raysharded.config.files import PATH_SETTINGS, read_config
from raysharded.config.loading import (
    KEY_VARIABLE,
    RANDOM_FORMATS,
    LoadOptions,
    Method,
    ModelImpl,
    NamedAdapter,
    ServeOptions,
    to_key,
)
from raysharded.config.sampling import MAX_LOGPROBS, Sampling
from raysharded.config.schema import (
    GIB,
    AdapterName,
    Location,
    Schema,
    existing_path,
    setting_error,
)
from raysharded.config.training import FinetuneOptions, Template, TrainOptions

__all__ = [
    "GIB",
    "KEY_VARIABLE",
    "MAX_LOGPROBS",
    "PATH_SETTINGS",
    "RANDOM_FORMATS",
    "AdapterName",
    "FinetuneOptions",
    "LoadOptions",
    "Location",
    "Method",
    "ModelImpl",
    "NamedAdapter",
    "Sampling",
    "Schema",
    "ServeOptions",
    "Template",
    "TrainOptions",
    "existing_path",
    "read_config",
    "setting_error",
    "to_key",
]
