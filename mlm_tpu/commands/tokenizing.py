"""The tokenizer that a config asks for."""

from mlm_tpu.commands.data import Data
from mlm_tpu.config.schema import Config
from mlm_tpu.tasks.span_corruption import sentinels_needed
from mlm_tpu.tokenization import residues
from mlm_tpu.tokenization.loading import load_tokenizer
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.tokenization.training import TokenizerRecipe, train_or_reuse_tokenizer

_USUAL_SENTINELS = 100


def configured_tokenizer(config: Config, data: Data) -> Tokenizer:
    """`config` is resolved."""
    settings, arch = config.tokenizer, config.model.arch
    source = settings.source or config.model.init_from
    completes = not source or settings.add_missing or source in residues.KINDS
    sentinels = settings.extra_ids or 0
    if arch == "t5" and completes and settings.extra_ids is None:
        sentinels = max(sentinels_needed(config.batch.max_length, config.objective), _USUAL_SENTINELS)
    if not source:
        assert settings.kind, "resolved"
        recipe = TokenizerRecipe(arch, settings.kind, settings.vocab_size, bool(settings.lowercase), sentinels)
        return train_or_reuse_tokenizer(data.corpora["train"], recipe, data.cache)

    tokenizer = load_tokenizer(source, "tokenizer.source" if settings.source else "model.init_from", settings.lowercase)
    needed = {"pad_token": "<pad>"} | ({"eos_token": "</s>"} if arch == "t5" else {"mask_token": "<mask>"})
    tokenizer = tokenizer.with_special_tokens(needed if completes else {}, sentinels)
    # A bare vocabulary is framed for an encoder, but T5 closes a text with EOS alone.
    return (
        tokenizer.with_eos_template()
        if arch == "t5" and tokenizer.special_token_id("eos_token") is not None
        else tokenizer
    )
