"""The shape of a model: its sizes, and which parts its blocks are made of.

Fields have `HookedTransformerConfig`'s names, where it has one.
"""

from math import prod
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ..base.settings import Settings

MAX_PARAMETERS = 500_000_000

Attention = Literal["softmax", "relu", "linear"]

_OPTIONAL_PARTS = {
    *("positional_embedding_type", "rotary_dim", "rotary_base", "rotary_adjacent_pairs"),
    *("n_key_value_heads", "attn_scale", "gated_mlp", "parallel_attn_mlp", "norm_placement"),
    "d_readout",
}


class Architecture(Settings):
    n_layers: int = Field(ge=1, le=256)
    d_model: int = Field(ge=1)
    n_heads: int = Field(ge=1, le=1024)
    d_head: int = Field(ge=1)
    d_mlp: int | None = Field(None, ge=1)
    n_ctx: int = Field(ge=1)
    d_vocab: int = Field(ge=1)
    d_vocab_out: int = Field(ge=1)
    act_fn: Literal["relu", "gelu", "gelu_new", "silu"] | None = None
    normalization_type: Literal["LN", "LNPre", "RMS", "RMSPre"] | None = "LN"
    attn_only: bool = False
    attention_dir: Literal["causal", "bidirectional"] = "causal"
    eps: float = Field(1e-5, gt=0)

    positional_embedding_type: Literal["standard", "rotary", "none"] = "standard"
    rotary_dim: int | None = Field(None, ge=2)
    rotary_base: float = Field(10_000.0, ge=1)
    rotary_adjacent_pairs: bool = False
    n_key_value_heads: int | None = Field(None, ge=1)
    attn_scale: float | None = Field(None, gt=0)
    """What the scores are divided by, if not the root of `d_head`."""
    gated_mlp: bool = False
    parallel_attn_mlp: bool = False
    norm_placement: Literal["input", "stream-before", "stream-after"] = "input"
    """`input` normalises what attention and the MLP read. The others replace the stream itself,
    before each of the two or after each sum, and have no final norm."""
    d_readout: int | None = Field(None, ge=1)
    """The width of a hidden layer in the read-out."""

    @field_validator("normalization_type", mode="before")
    @classmethod
    def _none_as_text(cls, value: Any) -> Any:
        """TOML and the command line have no null."""
        return None if value in ("none", "None", "null") else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        parts, rotary = self.optional_parts, self.positional_embedding_type == "rotary"
        faults = {
            "act_fn is missing; add it, or set attn_only": not (self.attn_only or self.act_fn),
            "act_fn is missing, and d_readout needs it; add it": self.d_readout and not self.act_fn,
            "attn_only leaves no MLP to be gated or parallel; drop one": (
                self.attn_only and (self.gated_mlp or self.parallel_attn_mlp)
            ),
            'the rotary_ settings need positional_embedding_type = "rotary"; add it': (
                not rotary and any(name.startswith("rotary_") for name in parts)
            ),
            f"rotary positions turn pairs within a head of {self.d_head}, so not {self.rotated} "
            "numbers; set an even rotary_dim of at most d_head": (
                rotary and (self.rotated % 2 or self.rotated > self.d_head)
            ),
            f"n_key_value_heads {self.key_heads} does not divide n_heads {self.n_heads}; "
            "change one": self.n_heads % self.key_heads,
            "norm_placement needs a norm; set normalization_type": (
                self.normalises_stream and not self.normalization_type
            ),
            "a parallel block has no stream between its attention and its MLP to normalise; "
            "drop parallel_attn_mlp or norm_placement": (
                self.normalises_stream and self.parallel_attn_mlp
            ),
            f"{self.parameters:,} parameters are past the limit of {MAX_PARAMETERS:,}; "
            "use a smaller model": self.parameters > MAX_PARAMETERS,
        }
        if fault := next((message for message, holds in faults.items() if holds), None):
            raise ValueError(fault)
        return self

    @property
    def optional_parts(self) -> dict[str, Any]:
        """The settings in which it departs from a block like GPT-2's."""
        return self.model_dump(include=_OPTIONAL_PARTS, exclude_defaults=True)

    def stored(self) -> dict[str, Any]:
        """Its settings, less the optional parts that it does not use."""
        return self.model_dump(exclude=_OPTIONAL_PARTS) | self.optional_parts

    @property
    def causal(self) -> bool:
        return self.attention_dir == "causal"

    @property
    def normalises_stream(self) -> bool:
        return self.norm_placement != "input"

    @property
    def key_heads(self) -> int:
        return self.n_key_value_heads or self.n_heads

    @property
    def rotated(self) -> int:
        """How many of each query's and key's numbers rotary positions turn."""
        return (self.rotary_dim or self.d_head) * (self.positional_embedding_type == "rotary")

    @property
    def mlp_width(self) -> int:
        return 0 if self.attn_only else self.d_mlp or 4 * self.d_model

    @property
    def heads(self) -> list[tuple[int, int]]:
        """Every (layer, head), in order."""
        return [(layer, head) for layer in range(self.n_layers) for head in range(self.n_heads)]

    @property
    def parameters(self) -> int:
        return sum(prod(shape) for shape in self.shapes().values())

    def activations(self, length: int, for_gradients: bool = False) -> int:
        """About how many numbers a run of one prompt holds. Gradients need every MLP's too."""
        per_layer = 3 * self.d_model + self.n_heads * (4 * self.d_head + 2 * length)
        mlps = self.n_layers if for_gradients else 1
        return length * (self.n_layers * per_layer + 2 * mlps * self.mlp_width + self.d_vocab)

    def projection(self, kind: str, part: str) -> str:
        """The name of the `W` or `b` of `Q`, `K` or `V`. Shared ones start with an underscore."""
        shared = self.n_key_value_heads is not None and part != "Q"
        return f"attn.{'_' * shared}{kind}_{part}"

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """`HookedTransformer`'s parameters, by name."""
        width, d_head, units = self.d_model, self.d_head, self.mlp_width
        heads = {"Q": self.n_heads, "K": self.key_heads, "V": self.key_heads}
        norm = {"LN": "wb", "RMS": "w"}.get(self.normalization_type or "", "")
        block: dict[str, tuple[int, ...]] = {f"ln1.{part}": (width,) for part in norm}
        block |= {self.projection("W", part): (heads[part], width, d_head) for part in heads}
        block |= {self.projection("b", part): (heads[part], d_head) for part in heads}
        block |= {"attn.W_O": (self.n_heads, d_head, width), "attn.b_O": (width,)}
        if not self.attn_only:
            block |= {f"ln2.{part}": (width,) for part in norm}
            block |= {"mlp.W_in": (width, units), "mlp.b_in": (units,)}
            block |= {"mlp.W_out": (units, width), "mlp.b_out": (width,)}
        if self.gated_mlp:
            block["mlp.W_gate"] = (width, units)

        shapes: dict[str, tuple[int, ...]] = {"embed.W_E": (self.d_vocab, width)}
        if self.positional_embedding_type == "standard":
            shapes["pos_embed.W_pos"] = (self.n_ctx, width)
        for layer in range(self.n_layers):
            shapes |= {f"blocks.{layer}.{name}": shape for name, shape in block.items()}
        if not self.normalises_stream:
            shapes |= {f"ln_final.{part}": (width,) for part in norm}
        if self.d_readout:
            shapes |= {"unembed.W_in": (width, self.d_readout), "unembed.b_in": (self.d_readout,)}
        shapes["unembed.W_U"] = (self.d_readout or width, self.d_vocab_out)
        return shapes | {"unembed.b_U": (self.d_vocab_out,)}
