"""The shape of a model: the `HookedTransformerConfig` fields that we support."""

from math import prod
from typing import Literal, Self

from pydantic import Field, model_validator

from ..base.settings import Settings

MAX_PARAMETERS = 500_000_000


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

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.attn_only and self.act_fn is None:
            raise ValueError("act_fn is missing; add it, or set attn_only")
        if self.parameters > MAX_PARAMETERS:
            raise ValueError(
                f"{self.parameters:,} parameters are past the limit of {MAX_PARAMETERS:,}; "
                "use a smaller model"
            )
        return self

    @property
    def causal(self) -> bool:
        return self.attention_dir == "causal"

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

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """`HookedTransformer`'s parameters, by name."""
        width, heads, d_head = self.d_model, self.n_heads, self.d_head
        norm = {"LN": "wb", "RMS": "w"}.get(self.normalization_type or "", "")
        block: dict[str, tuple[int, ...]] = {f"ln1.{part}": (width,) for part in norm}
        block |= {f"attn.W_{part}": (heads, width, d_head) for part in "QKV"}
        block |= {f"attn.b_{part}": (heads, d_head) for part in "QKV"}
        block |= {"attn.W_O": (heads, d_head, width), "attn.b_O": (width,)}
        if not self.attn_only:
            block |= {f"ln2.{part}": (width,) for part in norm}
            block |= {"mlp.W_in": (width, self.mlp_width), "mlp.b_in": (self.mlp_width,)}
            block |= {"mlp.W_out": (self.mlp_width, width), "mlp.b_out": (width,)}
        return {
            "embed.W_E": (self.d_vocab, width),
            "pos_embed.W_pos": (self.n_ctx, width),
            **{
                f"blocks.{layer}.{name}": shape
                for layer in range(self.n_layers)
                for name, shape in block.items()
            },
            **{f"ln_final.{part}": (width,) for part in norm},
            "unembed.W_U": (width, self.d_vocab_out),
            "unembed.b_U": (self.d_vocab_out,),
        }
