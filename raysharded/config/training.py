"""The settings of a fine-tuning run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from raysharded.config.sampling import SamplingRules
from raysharded.config.schema import Location, setting_error

Template = Literal["chat", "alpaca-lora", "llmtune"]

_Count = Annotated[int, Field(ge=1, le=10**9)]
_LENGTHS = ("steps", "epochs")
_DEFAULTS_BY_OBJECTIVE = {"dpo": {"lr": 1e-5, "beta": 0.1}, "grpo": {"lr": 1e-5, "beta": 0.0}}


def _to_names(value: Any) -> Any:
    items = [value] if isinstance(value, str) else value
    if not (isinstance(items, list | tuple | set) and all(isinstance(i, str) for i in items)):
        return value
    return sorted({name for item in items for name in item.replace(",", " ").split()})


def _to_columns(value: Any) -> Any:
    """From a flag's `FIELD=COLUMN,FIELD=COLUMN`."""
    if isinstance(value, str):
        return dict(item.partition("=")[::2] for item in value.split(","))
    return value


def _to_weights(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else _to_several(value)


def _to_several(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class RolloutOptions(SamplingRules):
    """The training settings that only `grpo` has."""

    num_generations: int = Field(8, ge=2, le=1024, description="completions per prompt")
    max_new_tokens: _Count = Field(256, description="maximum tokens per completion")
    temperature: float = Field(1.0, ge=0, description="sampling temperature")
    reward_weights: Annotated[tuple[float, ...], BeforeValidator(_to_weights)] = Field(
        (), description="the weight of each --reward in the sum; default: 1 for each"
    )

    @model_validator(mode="after")
    def _check_variety(self) -> Self:
        if self.temperature < 1e-3 or self.top_k == 1:
            raise ValueError(
                "greedy completions are all alike, so nothing is learned from comparing them: "
                "--temperature must be at least 0.001, and --top-k not 1"
            )
        return self


class TrainOptions(RolloutOptions):
    """The training settings that a server also accepts from a client."""

    objective: Literal["sft", "dpo", "grpo"] = Field(
        "sft", description="learn from answers (sft), preferences (dpo) or rewards (grpo)"
    )
    beta: Annotated[float, Field(ge=0, le=1e3)] | None = Field(
        None,
        description="how firmly the model is held to its reference; default: 0.1 (dpo), 0 (grpo)",
    )
    steps: _Count | None = Field(None, description="optimizer steps, instead of --epochs")
    epochs: Annotated[float, Field(gt=0, le=10**6)] | None = Field(
        None, description="passes over the data; default: 1"
    )
    batch_size: _Count = Field(8, description="examples per optimizer step; prompts, with grpo")
    micro_batch_size: _Count | None = Field(
        None,
        description="maximum examples per forward pass; default: chosen from their token counts",
    )
    lr: float = Field(2e-4, ge=0, le=1e30, description="peak learning rate; 1e-5 with dpo and grpo")
    warmup_steps: Annotated[int, Field(ge=0, le=10**9)] | None = Field(
        None, description="learning rate warm-up steps; default: 3 percent of all steps"
    )
    schedule: Literal["linear", "cosine", "constant"] = Field(
        "linear", description="learning rate schedule after the warm-up"
    )
    weight_decay: float = Field(0.0, ge=0, le=1e3, description="AdamW's weight decay")
    max_grad_norm: float = Field(
        1.0, ge=0, description="clip the gradient to this norm; 0 turns clipping off"
    )
    lora_r: int = Field(16, ge=1, le=1024, description="LoRA rank")
    lora_alpha: float = Field(32, gt=0, le=1e6, description="the update is scaled by alpha / rank")
    lora_dropout: float = Field(0.0, ge=0, lt=1, description="dropout on the adapter's inputs")
    target_modules: Annotated[tuple[str, ...], BeforeValidator(_to_names)] = Field(
        ("all-linear",), min_length=1, max_length=4096, description="linear layers to apply LoRA to"
    )
    seed: int = Field(
        42, ge=0, lt=2**32, description="seed for initialization, shuffling and dropout"
    )
    cutoff_len: Annotated[int, Field(ge=2)] | None = Field(
        None, description="maximum tokens per example; default: --max-context, else up to 2048"
    )
    truncate: Literal["right", "left"] = Field(
        "right", description="side from which a long example is truncated"
    )
    template: Template | None = Field(
        None,
        description="prompt template for instruction rows; default: chat if the model has a chat "
        "template, else alpaca-lora",
    )
    train_on_prompt: bool = Field(False, description="count the prompt's tokens in the loss too")
    use_eos_token: bool = Field(True, description="end each answer and text with the EOS token")
    data_type: Literal["alpaca", "gpt4all"] | None = Field(
        None, description="dataset format; gpt4all joins prompt and response with a line break"
    )
    val_set_size: float = Field(
        0.0,
        ge=0,
        description="validation set size: a fraction if below 1, else a number of examples",
    )
    eval_steps: _Count | None = Field(
        None, description="steps between validations; default: --save-steps"
    )
    save_steps: int = Field(
        50, ge=0, description="steps between checkpoints; 0 saves only at the end"
    )
    save_total_limit: _Count = Field(3, description="checkpoints to keep")
    keep_best: bool = Field(
        False, description="end with the adapter that validated best, and keep its checkpoint"
    )
    logging_steps: _Count = Field(10, description="steps between progress lines")
    resume: bool = Field(False, description="resume from the last checkpoint in --output")
    overwrite: bool = Field(False, description="replace an earlier run in --output")

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("--steps and --epochs exclude each other")
        return self

    def check_rollout_settings(self) -> None:
        """Once the objective is settled, which on a resume the checkpoint may do."""
        for name, field in RolloutOptions.model_fields.items():
            default = field.get_default(call_default_factory=True)
            if self.objective != "grpo" and getattr(self, name) != default:
                raise setting_error(name, f"--{name.replace('_', '-')} goes with --objective grpo.")

    @model_validator(mode="after")
    def _fill_objectives_defaults(self) -> Self:
        """They do not count as stated, so a resumed run keeps its own."""
        defaults, stated = _DEFAULTS_BY_OBJECTIVE.get(self.objective, {}), self.stated
        vars(self).update({name: value for name, value in defaults.items() if name not in stated})
        return self

    @property
    def stated(self) -> dict[str, Any]:
        """The settings that were given explicitly, without those that a subclass adds."""
        names = self.model_fields_set & TrainOptions.model_fields.keys()
        return self.model_dump(include=names, exclude_none=True)

    @property
    def examples_at_once(self) -> int:
        return min(self.batch_size, self.micro_batch_size or self.batch_size)

    @classmethod
    def layered(cls, *layers: Mapping[str, Any]) -> Self:
        """Later layers win. None counts as not given."""
        values: dict[str, Any] = {}
        for layer in layers:
            given = {name: value for name, value in layer.items() if value is not None}
            if given.keys() & _LENGTHS:
                values = {name: value for name, value in values.items() if name not in _LENGTHS}
            values |= given
        return cls(**values)


class FinetuneOptions(TrainOptions):
    """Adds the settings that only the calling process uses."""

    dataset: Location | None = Field(
        None, description="a JSON, JSON Lines, CSV or text file, or a hub dataset"
    )
    eval_dataset: Location | None = Field(
        None, description="a dataset to validate on, instead of --val-set-size"
    )
    output: Location | None = Field(None, description="the folder for the adapter")
    split: Location = Field("train", description="split of a hub dataset")
    eval_split: Location | None = Field(
        None, description="split of --eval-dataset; default: --split"
    )
    encoding: Location | None = Field(
        None, description="the dataset file's encoding, such as gbk, if not UTF-8, UTF-16 or UTF-32"
    )
    columns: Annotated[dict[str, str], BeforeValidator(_to_columns)] = Field(
        default_factory=dict, description="which of the dataset's columns holds each field"
    )
    sample_by: Literal["line", "paragraph", "document"] = Field(
        "line", description="what one example is in a text file"
    )
    reward: Annotated[tuple[Callable[..., Any] | Location, ...], BeforeValidator(_to_several)] = (
        Field((), description="a function that scores completions; repeatable")
    )
    tensorboard: bool = Field(False, description="also write TensorBoard logs to runs/ in --output")
