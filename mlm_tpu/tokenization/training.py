"""Training a BPE, WordPiece or Unigram tokenizer. The same text and recipe always give the same one."""

import heapq
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import sentencepiece
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from mlm_tpu import console
from mlm_tpu.architectures import ARCHITECTURES, Arch, TokenizerKind
from mlm_tpu.cache import Cache
from mlm_tpu.readers.corpus import Corpus, content_hash
from mlm_tpu.readers.fingerprints import fingerprint
from mlm_tpu.tokenization.tokenizer import Tokenizer

SAMPLE_CHARACTERS = 50_000_000
_PASSAGE = 1000
_LONGEST_WORD = 64  # Trainers take time and memory by the square of a word's length, and a protein is one word.
_UNBROKEN = re.compile(rf"(\S{{{_LONGEST_WORD}}})(?=\S)")


@dataclass(frozen=True)
class TokenizerRecipe:
    arch: Arch
    kind: TokenizerKind
    vocab_size: int
    lowercase: bool = False
    extra_ids: int = 0


def train_or_reuse_tokenizer(corpora: list[Corpus], recipe: TokenizerRecipe, cache: Cache) -> Tokenizer:
    def build(folder: Path) -> None:
        alphabet: set[str] = set()

        def noting_letters(corpus: Corpus) -> Iterator[str]:
            for record in corpus.records(bar):
                if recipe.kind == "wordpiece":  # It has no bytes to fall back on, so it needs every character.
                    alphabet.update(record)
                yield record

        with console.progress_bar(
            "Sampling text for the tokenizer", sum(sum(corpus.sizes) for corpus in corpora)
        ) as bar:
            # An equal room for each source, so that a small language is not drowned.
            each = [sample(noting_letters(corpus), SAMPLE_CHARACTERS // len(corpora)) for corpus in corpora]
        passages = [passage for some in each for passage in some]
        unsampled = alphabet.difference(*passages)
        with console.progress_bar(f"Training a {recipe.kind} tokenizer"):
            tokenizer = train(passages + sorted(unsampled), recipe)
        if (size := tokenizer.size - recipe.extra_ids) > recipe.vocab_size:
            console.warn(f"tokenizer.vocab_size is {recipe.vocab_size}, but the alphabet alone needs {size} tokens.")
        tokenizer.save(folder)

    return Tokenizer.open(cache.folder("tokenizers", [fingerprint(corpora, cache), asdict(recipe)], build))


def sample(records: Iterable[str], characters: int) -> list[str]:
    """Short passages from all over the corpus, `characters` long at most in all: those with the smallest hashes."""
    kept: list[tuple[int, str]] = []
    total = 0
    for number, record in enumerate(records):
        for start in range(0, len(record), _PASSAGE):
            passage = record[start : start + _PASSAGE]
            heapq.heappush(kept, (-content_hash(f"{number} {start}"), passage))
            total += len(passage)
            while total > characters:
                total -= len(heapq.heappop(kept)[1])
    return [_UNBROKEN.sub(r"\1 ", passage) for _, passage in sorted(kept)]


def train(passages: list[str], recipe: TokenizerRecipe) -> Tokenizer:
    traits = ARCHITECTURES[recipe.arch]
    names = traits.special_tokens_map
    control = list(dict.fromkeys(names.values()))
    if recipe.lowercase:
        passages = [normalizers.Lowercase().normalize_str(passage) for passage in passages]
    trainer = {"bpe": _bpe, "wordpiece": _wordpiece, "unigram": _unigram}[recipe.kind]
    backend = trainer(passages, recipe.vocab_size, control, names["unk_token"])
    if recipe.lowercase:
        backend.normalizer = normalizers.Lowercase()

    backend.add_special_tokens([token for token in control if token != names.get("mask_token")])

    first, last = names.get("cls_token", ""), names.get("sep_token") or names["eos_token"]
    second = f"$B:1 {last}:1" if traits.token_types > 1 else f"$B {last}"
    backend.post_processor = processors.TemplateProcessing(
        single=f"{first} $A {last}".split(),
        pair=f"{first} $A {last} {second}".split(),
        special_tokens=[(token, backend.token_to_id(token)) for token in (first, last) if token],
    )
    return Tokenizer(backend, {}).with_special_tokens(dict(names), recipe.extra_ids)


def _bpe(passages: list[str], size: int, control: list[str], unknown: str) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=control, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(passages, trainer)
    return backend


def _wordpiece(passages: list[str], size: int, control: list[str], unknown: str) -> tokenizers.Tokenizer:
    words = pre_tokenizers.Sequence(
        # WordPiece gives up on a word of more than 100 characters.
        [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Split(Regex(".{100}"), "isolated")]
    )
    characters = sorted({character for passage in passages for character in passage if not character.isspace()})
    # The trainer numbers ##a, ##b, ... in hash order, and breaks ties by number. Listing them first fixes the order.
    alphabet = characters + [f"##{c}" for c in characters if len(words.pre_tokenize_str(f"a{c}")) == 1]
    learner = tokenizers.Tokenizer(models.WordPiece())
    learner.pre_tokenizer = words
    trainer = trainers.WordPieceTrainer(vocab_size=size, special_tokens=control + alphabet, show_progress=False)
    learner.train_from_iterator(passages, trainer)

    backend = tokenizers.Tokenizer(models.WordPiece(learner.get_vocab(with_added_tokens=False), unk_token=unknown))
    backend.pre_tokenizer = words
    backend.decoder = decoders.WordPiece(cleanup=False)
    return backend


def _unigram(passages: list[str], size: int, control: list[str], unknown: str) -> tokenizers.Tokenizer:
    # SentencePiece's trainer, because the one in `tokenizers` gives other scores each time.
    fixed = control + [f"<0x{byte:02X}>" for byte in range(256)]
    alphabet = {character for passage in passages for character in passage}
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(passages),
        model_writer=written,
        vocab_size=max(size - len(fixed), len(alphabet) + 2),
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        max_sentence_length=8 * _PASSAGE,
        bos_id=-1,
        eos_id=-1,
        num_threads=8,  # Fixed, since the order of its sums follows the number of threads.
        minloglevel=2,
    )
    learnt = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    pieces = {learnt.id_to_piece(index): learnt.get_score(index) for index in range(1, len(learnt))}
    vocabulary = [(piece, 0.0) for piece in fixed] + [item for item in pieces.items() if item[0] not in fixed]

    backend = tokenizers.Tokenizer(models.Unigram(vocabulary, unk_id=control.index(unknown), byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        # Cutting after "<" keeps the text "<0x41>" from being read as the byte of that name.
        [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Split("<", "merged_with_previous")]
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return backend
