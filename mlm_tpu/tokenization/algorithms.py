"""Learning a BPE, WordPiece or Unigram vocabulary, deterministically.

Each function returns a pipeline without a template, whose first ids are the `special_tokens`, in their order.
"""

import io

import sentencepiece
import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers, trainers

PASSAGE_CHARACTERS = 1000  # The longest passage that a sample of the corpus holds.

_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_SENTENCEPIECE_THREADS = 8  # Fixed, since the order of its sums follows the number of threads.


def train_bpe(passages: list[str], vocab_size: int, special_tokens: list[str]) -> tokenizers.Tokenizer:
    """Byte-level BPE, as in GPT-2 and RoBERTa."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=special_tokens,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(passages, trainer)
    return backend


def train_wordpiece(
    passages: list[str], vocab_size: int, special_tokens: list[str], unk_token: str
) -> tokenizers.Tokenizer:
    """WordPiece, as in BERT."""
    # WordPiece gives up on a word of more than 100 characters.
    split_long_words = pre_tokenizers.Split(Regex(".{100}"), "isolated")
    pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.BertPreTokenizer(), split_long_words])

    # The trainer numbers ##a, ##b, ... in hash order, and breaks ties by number. Listing them first fixes the order.
    first_tokens = special_tokens + _wordpiece_alphabet(passages, pre_tokenizer)
    trainer = trainers.WordPieceTrainer(vocab_size=vocab_size, special_tokens=first_tokens, show_progress=False)
    learner = tokenizers.Tokenizer(models.WordPiece())
    learner.pre_tokenizer = pre_tokenizer
    learner.train_from_iterator(passages, trainer)

    # The learner now takes the alphabet for special tokens, so only its vocabulary is kept.
    vocabulary = learner.get_vocab(with_added_tokens=False)
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unk_token))
    backend.pre_tokenizer = pre_tokenizer
    backend.decoder = decoders.WordPiece(cleanup=False)
    return backend


def _wordpiece_alphabet(passages: list[str], pre_tokenizer: pre_tokenizers.PreTokenizer) -> list[str]:
    """Every character but white space, followed by the "##" form of those that can continue a word."""
    characters = sorted(character for character in _distinct_characters(passages) if not character.isspace())
    continuations = []
    for character in characters:
        words = pre_tokenizer.pre_tokenize_str(f"a{character}")
        if len(words) == 1:
            continuations.append(f"##{character}")
    return characters + continuations


def train_unigram(
    passages: list[str], vocab_size: int, special_tokens: list[str], unk_token: str
) -> tokenizers.Tokenizer:
    """Unigram, as in T5, with byte fallback."""
    reserved = special_tokens + _BYTE_TOKENS
    scores = _learn_unigram_scores(passages, vocab_size - len(reserved))
    vocabulary = [(piece, 0.0) for piece in reserved]
    vocabulary += [(piece, score) for piece, score in scores.items() if piece not in reserved]

    model = models.Unigram(vocabulary, unk_id=special_tokens.index(unk_token), byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    # Splitting after "<" keeps the text "<0x41>" from being read as the byte of that name.
    split_byte_names = pre_tokenizers.Split("<", "merged_with_previous")
    mark_spaces = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.pre_tokenizer = pre_tokenizers.Sequence([mark_spaces, split_byte_names])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return backend


def _learn_unigram_scores(passages: list[str], pieces: int) -> dict[str, float]:
    """The log probabilities of about `pieces` learned pieces, or of more if the alphabet needs them.

    SentencePiece learns them, because the trainer in `tokenizers` gives other scores each time.
    """
    min_pieces = len(_distinct_characters(passages)) + 2  # with SentencePiece's own <unk> and space
    model_file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(passages),
        model_writer=model_file,
        vocab_size=max(pieces, min_pieces),
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        max_sentence_length=8 * PASSAGE_CHARACTERS,  # In bytes. A longer passage would be skipped.
        bos_id=-1,
        eos_id=-1,
        num_threads=_SENTENCEPIECE_THREADS,
        minloglevel=2,
    )
    learned = sentencepiece.SentencePieceProcessor(model_proto=model_file.getvalue())
    piece_ids = range(1, len(learned))  # Id 0 is its <unk>.
    return {learned.id_to_piece(piece_id): learned.get_score(piece_id) for piece_id in piece_ids}


def _distinct_characters(passages: list[str]) -> set[str]:
    return {character for passage in passages for character in passage}
