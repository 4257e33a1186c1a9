"""Made-up text in many scripts, and small tokenizer files that other libraries learn from it."""

import io
import json
import random
import unicodedata

import sentencepiece
import tokenizers

WORDS = {
    "latin": "The otter Paris sells green boats, it's 1984 (or so).",
    "accents": "Möchte schön Straße naïve Éléonore İstanbul Việt phở",
    "cyrillic": "Москва выдра Ёлка йод продаёт лодки",
    "greek": "Αθήνα βίδρα ΟΔΟΣ πράσινη",
    "arabic": "القاهرة ثَعْلَب مُدَرِّس قارب",
    "hebrew": "שָׁלוֹם סירה ירוקה",
    "hindi": "दिल्ली ऊदबिलाव हरी नाव बेचता क़लम",
    "tamil": "சென்னை படகு கொடு",
    "thai": "ประเทศไทย น้ำ เรือสีเขียว ที่นี่",
    "chinese": "水獭 卖了 绿色的船。 北京",
    "japanese": "かわうそが ボート 東京です ｶﾞｲﾄﾞ",
    "korean": "수달이 초록 배를 판다 ㅋㅋㅠㅠ",
    "symbols": "☃ 🦦 👩\u200d🔬 ﬁne ① x² ™",
}
_SEPARATORS = [" "] * 12 + ["", "", "  ", "\t", "\u00a0", "\u3000", "\u200b"]
_NEVER_LEARNED = ["ᚠᚢᚦ", "ጤና", "\U0001d518", "\x07"]


def words_of(*scripts):
    return [word for script in scripts or WORDS for word in WORDS[script].split(" ")]


def corpus(*scripts):
    rng = random.Random(0)
    words = words_of(*scripts)
    return [" ".join(rng.choices(words, k=8)) for _ in range(300)]


def texts(extra_words=(), *, decomposed=True, count=200):
    """Seeded texts of known and unknown words, in either case, with odd spaces and perhaps decomposed."""
    rng = random.Random(1)
    words = [*words_of(), *_NEVER_LEARNED, *extra_words * 4]
    changes = [str, str, str, str.upper, str.title]
    if decomposed:
        changes.append(lambda word: unicodedata.normalize("NFD", word))

    def text():
        chosen = rng.choices(words, k=rng.randint(1, 8))
        return "".join(rng.choice(changes)(word) + rng.choice(_SEPARATORS) for word in chosen).strip()

    return [text() for _ in range(count)]


def write_sentencepiece(folder, kind="unigram", **options):
    model = io.BytesIO()
    settings = {"vocab_size": 600, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()), model_writer=model, model_type=kind, **settings
    )
    folder.mkdir(exist_ok=True)
    (folder / "spiece.model").write_bytes(model.getvalue())
    return folder / "spiece.model"


def write_vocab_txt(folder, *scripts, lowercase=False, strip_accents=False):
    learner = tokenizers.BertWordPieceTokenizer(lowercase=lowercase, strip_accents=strip_accents)
    learner.train_from_iterator(corpus(*scripts), vocab_size=500, show_progress=False)
    folder.mkdir(exist_ok=True)
    learner.save_model(str(folder))
    return folder / "vocab.txt"


def write_vocab_json(folder):
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(corpus(), vocab_size=500, show_progress=False, special_tokens=special_tokens)
    folder.mkdir(exist_ok=True)
    learner.save_model(str(folder))
    return folder / "vocab.json"


def write_beside(file, **contents):
    for name, content in contents.items():
        file.with_name(f"{name}.json").write_text(json.dumps(content))


def training_ids(tokenizer, records):
    """The ids that a token store gets for each record, within the template."""
    tokens, lengths = tokenizer.encode_flat(records)
    before, after = tokenizer.template_ids
    ends = lengths.cumsum()
    return [before + tokens[end - length : end].tolist() + after for end, length in zip(ends, lengths, strict=True)]
