"""A pretrained causal language model, as the p0 that scores spans and as a learner to quiz."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from iclprobe.trained_models.base.devices import resolve_device
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.loading.pretrained import read_pretrained
from iclprobe.trained_models.network.model import digest

from .parses import Span, shortened

BEGIN = "-"
"""A span is scored as an item of a list, where a lone word is as natural as a sentence."""
_TOKENS_AT_ONCE, _TOKENS_A_NOTICE = 512, 2000

OnStage = Callable[[str], None]


class LanguageModel:
    """A Hugging Face name or a local folder. Code that comes with a model is never run."""

    def __init__(self, name: str | Path, device: str = "auto") -> None:
        self.name, self.device = str(name), resolve_device(device)
        self.tokenizer, network = read_pretrained(self.name)
        self.network = network.to(self.device).eval()
        config = network.config.get_text_config()
        self.context: int | None = getattr(config, "max_position_embeddings", None)
        special = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        self._start = [token for token in special if token is not None][:1]
        self._check()

    def fingerprint(self) -> str:
        """A name on the hub can come to mean other weights."""
        return digest(dict(self.network.named_parameters()))

    def log_likelihoods(
        self, spans: Iterable[Span], on_stage: OnStage = lambda stage: None
    ) -> dict[Span, float]:
        """log p0 of each span, in nats. Each distinct text is run once.

        `<end>` is any token that ends a line or the text, so a blank line counts whether the
        tokenizer makes it one token or two.
        """
        wanted = list(dict.fromkeys(spans))
        texts = list(dict.fromkeys(span.text for span in wanted))
        # The space goes with the word after it, as tokenizers expect.
        encoded = [self._encode(f"{BEGIN} {text}".rstrip(), "the span", text) for text in texts]
        given = [max(1, sum(stop <= len(BEGIN) for _, stop in places)) for _, places in encoded]
        rows = [ids for ids, _ in encoded]
        asked = [range(first - 1, len(ids)) for first, ids in zip(given, rows, strict=True)]
        scores = {}
        for index, logits in self._logits(rows, asked, on_stage):
            chances = logits.log_softmax(dim=-1)
            tokens = torch.tensor(rows[index][given[index] :], dtype=torch.long, device=self.device)
            inside = float(chances[:-1].gather(1, tokens[:, None]).double().sum())
            end = float(chances[-1, self._ends].logsumexp(dim=0)) if self._ends else 0.0
            scores[texts[index]] = inside, end
        return {span: scores[span.text][0] + span.ends * scores[span.text][1] for span in wanted}

    def answers(
        self,
        prompts: Sequence[tuple[str, Sequence[tuple[int, int]]]],
        on_stage: OnStage = lambda stage: None,
    ) -> list[list[bool]]:
        """For each label, given by its place in a prompt: whether greedy decoding would write it.

        One pass serves every label of a prompt. The token after a label must not go on with its
        last word, or `Austria` would pass for a model that writes `Austrian`.
        """
        encoded = [self._encode(text, "the prompt", text) for text, _ in prompts]
        labels = [
            [[i for i, (a, b) in enumerate(places) if b > start and a < end] for start, end in own]
            for (_, places), (_, own) in zip(encoded, prompts, strict=True)
        ]
        if not all(tokens for own in labels for tokens in own):
            raise InputError(
                f"the tokenizer of {self.name} drops a whole label; choose another --lm"
            )
        asked = [sorted({p for t in own for p in (t[0] - 1, *t)}) for own in labels]
        found: list[list[bool]] = [[] for _ in prompts]
        for index, logits in self._logits([ids for ids, _ in encoded], asked, on_stage):
            ids = encoded[index][0]
            greedy = dict(zip(asked[index], logits.argmax(dim=-1).tolist(), strict=True))
            found[index] = [
                all(greedy[token - 1] == ids[token] for token in tokens)
                and not self._goes_on([ids[token] for token in tokens], greedy[tokens[-1]])
                for tokens in labels[index]
            ]
        return found

    def _goes_on(self, label: list[int], following: int) -> bool:
        written = self.tokenizer.decode(label)
        return bool(self.tokenizer.decode([*label, following])[len(written) :][:1].isalnum())

    def _encode(self, text: str, kind: str, shown: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The tokens with their places. Text that spells a special token stays text."""
        found = self.tokenizer(
            text,
            add_special_tokens=False,
            split_special_tokens=True,
            return_offsets_mapping=True,
            verbose=False,
        )
        ids = [*self._start, *found["input_ids"]]
        if self.context and len(ids) > self.context:
            raise InputError(
                f"{kind} {shortened(shown)!r} takes {len(ids):,} tokens, past the context of "
                f"{self.context:,} of {self.name}; shorten it, or choose another --lm"
            )
        return ids, [*[(0, 0)] * len(self._start), *found["offset_mapping"]]

    @cached_property
    def _ends(self) -> list[int]:
        pieces = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        ends = {token for token, piece in enumerate(pieces) if piece.lstrip(" \r").startswith("\n")}
        return sorted(ends | {self.tokenizer.eos_token_id} - {None})

    def _logits(
        self, rows: Sequence[list[int]], asked: Sequence[Sequence[int]], on_stage: OnStage
    ) -> Iterator[tuple[int, Float[Tensor, "asked vocabulary"]]]:
        """Each row's index, and its logits at the positions asked for. Batched by length."""
        waiting = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        done, told, total = 0, -_TOKENS_A_NOTICE, sum(map(len, rows))
        while waiting:
            if done >= told + _TOKENS_A_NOTICE:
                on_stage(f"Scoring {total:,} tokens" + f": {done / total:.0%}" * bool(done))
                told = done
            longest = len(rows[waiting[0]])
            room = waiting[: max(1, _TOKENS_AT_ONCE // longest)]
            batch = [index for index in room if len(rows[index]) >= 0.75 * longest]
            logits = self._run([rows[index] for index in batch], [asked[index] for index in batch])
            yield from zip(batch, logits.split([len(asked[index]) for index in batch]), strict=True)
            waiting = waiting[len(batch) :]
            done += sum(len(rows[index]) for index in batch)

    @torch.inference_mode()
    def _run(self, rows: list[list[int]], asked: list[Sequence[int]]) -> Tensor:
        # Padding on the right shifts no position, and a causal model cannot see it.
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(self.device)
        where = [(row, position) for row, own in enumerate(asked) for position in own]
        kept = tuple(torch.tensor(where, device=self.device).T)
        # The output layer is a third of the work, so it gets the asked positions alone.
        head = self.network.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0][kept][None]):
            logits = self.network(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        if not logits.sum().isfinite():
            raise InputError(f"{self.name} gives NaN or infinite logits; choose another --lm")
        return logits[0].float()

    def _check(self) -> None:
        """Such models load without an error, and then give plausible wrong numbers."""
        remedy = "choose a causal language model, such as openai-community/gpt2"
        if not self.tokenizer.is_fast or not self.tokenizer.encode("a", add_special_tokens=False):
            raise InputError(f"{self.name} has no usable tokenizer; save a tokenizer.json with it")
        if len(self.tokenizer) > self.network.get_input_embeddings().weight.shape[0]:
            raise InputError(
                f"the tokenizer of {self.name} has more tokens than the model; {remedy}"
            )
        first, second = self._run([[0, 0], [0, 1]], [[0], [0]])
        if not torch.allclose(first, second, atol=1e-4):
            raise InputError(f"{self.name} sees the tokens that it is to predict; {remedy}")
