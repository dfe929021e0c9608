"""The tokenizers: UTF-8 bytes, or a Hugging Face tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nexus_bench.workloads.digests import compute_digest

Span = tuple[int, int]

_UNMERGEABLE = "\U0010fffd"  # a private-use character, which no vocabulary merges with text


class AnnotatedText(NamedTuple):
    """A text and the character spans that the loss covers."""

    text: str
    spans: list[Span] | None = None  # ascending and disjoint; None covers the whole text
    has_special_tokens: bool = False  # whether `text` has its start and end tokens already
    split_key: str | None = None  # examples with the same key are in the same split


class Tokenizer(ABC):
    digest: str
    vocab_size: int
    start_ids: Sequence[int] = ()  # before a document
    end_ids: Sequence[int] = ()  # after a document
    eos_token = ""
    added_tokens: tuple[str, ...] = ()  # matched before pre-tokenization, longest first
    special_tokens: Sequence[str] = ()  # the added tokens that are control tokens

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.min_scalar_type(self.vocab_size - 1)

    @abstractmethod
    def encode(self, texts: list[str]) -> Iterator[NDArray[Any]]: ...

    @abstractmethod
    def decode(self, tokens: list[int]) -> str: ...

    def find_last_token(self, text: str) -> str:
        """Return the added token that `text` ends with, or an empty string."""
        return (
            next(filter(text.endswith, self.added_tokens))
            if text.endswith(self.added_tokens)
            else ""
        )

    def encode_with_masks(
        self, examples: list[AnnotatedText]
    ) -> Iterator[tuple[NDArray[Any], NDArray[np.bool_]]]:
        """Yield the tokens and the loss mask of each example.

        Scored and unscored segments are encoded separately. No token then spans a boundary, and a
        prompt has the tokens that it has at inference, when no answer follows it.
        """
        segments, previous_segments, is_scored, segment_offsets = [], [], [], [0]
        for text, spans, *_ in examples:
            boundaries = (0, len(text)) if spans is None else chain.from_iterable(spans)
            previous = ""
            for index, (start, end) in enumerate(pairwise((0, *boundaries, len(text)))):
                if start < end:
                    previous_segments.append(previous)
                    segments.append(previous := text[start:end])
                    is_scored.append(index % 2 == 1)
            segment_offsets.append(len(segments))
        encoded = list(self._encode_continuations(segments, previous_segments))
        lengths = np.array([len(tokens) for tokens in encoded], np.int64)
        tokens = np.concatenate([np.empty(0, self.dtype), *encoded])
        mask = np.repeat(np.array(is_scored, bool), lengths)
        for start, end in pairwise(np.append(0, lengths.cumsum())[segment_offsets].tolist()):
            yield tokens[start:end], mask[start:end]

    def _encode_continuations(
        self, segments: list[str], previous_segments: list[str]
    ) -> Iterator[NDArray[Any]]:
        return self.encode(segments)


class ByteTokenizer(Tokenizer):
    digest, vocab_size = "bytes", 256

    def encode(self, texts: list[str]) -> Iterator[NDArray[Any]]:
        return (np.frombuffer(text.encode(), dtype=np.uint8) for text in texts)

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class HuggingFaceTokenizer(Tokenizer):
    """Calls the Rust backend directly, which avoids the Python lists that transformers builds."""

    def __init__(self, tokenizer: Any) -> None:
        self.wrapped, self._backend = tokenizer, tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        probe = self._backend.encode("a")
        self.start_ids = probe.ids[: probe.special_tokens_mask.index(0)]
        if tokenizer.eos_token_id is not None:
            self.end_ids, self.eos_token = [tokenizer.eos_token_id], tokenizer.eos_token
        added = [t for t in tokenizer.added_tokens_decoder.values() if t.content.strip()]
        self.added_tokens = tuple(sorted((token.content for token in added), key=len, reverse=True))
        self.special_tokens = [token.content for token in added if token.special]
        self._stripping_tokens = {token.content for token in added if token.rstrip}
        self.vocabulary = self._backend.get_vocab()
        self.vocab_size = max(self.vocabulary.values()) + 1
        self.digest = compute_digest(self._backend.to_str(), self.start_ids, self.end_ids)

    def encode(self, texts: list[str]) -> Iterator[NDArray[Any]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return (np.array(encoding.ids, dtype=self.dtype) for encoding in encodings)

    def decode(self, tokens: list[int]) -> str:
        text: str = self._backend.decode(tokens, skip_special_tokens=False)
        return text

    def encode_with_masks(
        self, examples: list[AnnotatedText]
    ) -> Iterator[tuple[NDArray[Any], NDArray[np.bool_]]]:
        """Encode a plain prompt and its completion as one text, and chats in segments.

        The boundary of a plain prompt is arbitrary: its trailing space belongs to the completion's
        first token. The scored tokens start where they differ from those of the prompt alone.
        """
        pairs = [
            example for example in examples if example.spans and not example.has_special_tokens
        ]
        texts = self.encode([pair.text for pair in pairs])
        prompts = self.encode([text[: spans[0][0]] for text, spans, *_ in pairs if spans])
        others = super().encode_with_masks(
            [e for e in examples if e.has_special_tokens or not e.spans]
        )
        for example in examples:
            if example.has_special_tokens or not example.spans:
                yield next(others)
                continue
            tokens, prompt = next(texts), next(prompts)
            mask = np.ones(len(tokens), bool)
            mask[: len(prompt)] = np.logical_or.accumulate(
                tokens[: len(prompt)] != prompt[: len(tokens)]
            )
            yield tokens, mask

    def _encode_continuations(
        self, segments: list[str], previous_segments: list[str]
    ) -> Iterator[NDArray[Any]]:
        """Encode each segment after an anchor, so that it is not treated as the start of a text.

        SentencePiece prepends a space to a text, and Phi's tokens strip the whitespace after them.
        """
        if not (self._prepends_space or self._stripping_tokens):
            return self.encode(segments)
        anchors = list(map(self._choose_anchor, previous_segments))
        distinct = list(set(anchors))
        lengths = dict(zip(distinct, map(len, self.encode(distinct)), strict=True))
        encoded = self.encode(list(map(str.__add__, anchors, segments)))
        return (tokens[lengths[anchor] :] for anchor, tokens in zip(anchors, encoded, strict=True))

    def _choose_anchor(self, previous_segment: str) -> str:
        token = self.find_last_token(previous_segment.rstrip())
        if token and (previous_segment.endswith(token) or token in self._stripping_tokens):
            return token
        return _UNMERGEABLE if previous_segment and self._prepends_space else ""

    @cached_property
    def _prepends_space(self) -> bool:
        alone, anchor, anchored = self.encode(["a", _UNMERGEABLE, _UNMERGEABLE + "a"])
        return not np.array_equal(anchored[len(anchor) :], alone)
