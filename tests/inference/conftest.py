from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import transformers

from mlm_tpu.models.network import Network
from tests.hf.models import export, random_model


@pytest.fixture(scope="session")
def exported(tokenizers, tmp_path_factory):
    """The folder of a tiny random model with this head."""

    @cache
    def exported(name, head="pretraining"):
        folder = tmp_path_factory.mktemp("model") / "hf"
        if head == "none":
            for loader in (transformers.AutoModel, transformers.AutoTokenizer):
                loader.from_pretrained(exported(name)).save_pretrained(folder)
            return folder
        network, _, tokenizer = random_model(name, tokenizers)
        spec = replace(network.spec, head=head)
        rng = np.random.default_rng(1)
        weights = {
            key: rng.normal(key.endswith("scale"), 0.2, shape.shape).astype(np.float32)
            for key, shape in Network(spec).shapes.items()
        }
        weights["tokens.embedding"] *= 5  # Otherwise every word would get the same tag.
        return export(folder, spec, weights, tokenizer)

    return exported
