"""The one schema behind the flags, the YAML files, the Serve arguments and the Python keywords."""

from raysharded.config.access import (
    ADMIN_KEY_VARIABLE,
    ANY_ORIGIN,
    KEY_VARIABLE,
    KEY_VARIABLES,
    keys_in_environment,
    to_key,
)
from raysharded.config.files import read_config
from raysharded.config.loading import (
    RANDOM_FORMATS,
    LoadOptions,
    Method,
    ModelImpl,
    NamedAdapter,
    ServeOptions,
)
from raysharded.config.sampling import MAX_LOGPROBS, Sampling, SamplingRules
from raysharded.config.schema import (
    GIB,
    AdapterName,
    Location,
    Schema,
    existing_path,
    setting_error,
)
from raysharded.config.training import FinetuneOptions, RolloutOptions, Template, TrainOptions

__all__ = [
    "ADMIN_KEY_VARIABLE",
    "ANY_ORIGIN",
    "GIB",
    "KEY_VARIABLE",
    "KEY_VARIABLES",
    "MAX_LOGPROBS",
    "RANDOM_FORMATS",
    "AdapterName",
    "FinetuneOptions",
    "LoadOptions",
    "Location",
    "Method",
    "ModelImpl",
    "NamedAdapter",
    "RolloutOptions",
    "Sampling",
    "SamplingRules",
    "Schema",
    "ServeOptions",
    "Template",
    "TrainOptions",
    "existing_path",
    "keys_in_environment",
    "read_config",
    "setting_error",
    "to_key",
]
