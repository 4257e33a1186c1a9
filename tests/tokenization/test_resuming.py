"""A run keeps its stored tokenizer, and resumes only while `tokenizer.source` is still that one."""

import pytest
import tokenizers as hf_tokenizers

from mlm_tpu import UserError
from mlm_tpu.commands.prepare import prepare
from mlm_tpu.commands.stages.inputs import inputs_for_writing
from tests.support import all_records, plan_for, tiny, write_lines
from tests.tokenization import scripts


def begin_run(config, folder):
    prepare(config)
    write_lines(folder / "metrics.jsonl", ['{"step": 1, "split": "train", "loss": 1.0}'])


def test_a_changed_template_is_another_tokenizer(tokenizers, corpus, tmp_path):
    file = tmp_path / "tokenizer.json"
    backend = hf_tokenizers.Tokenizer.from_str(tokenizers["bert"].backend.to_str())
    backend.save(str(file))
    config = tiny(corpus, tmp_path / "run", f"tokenizer.source={file}")
    begin_run(config, tmp_path / "run")
    assert inputs_for_writing(config).resumed

    backend.post_processor = None
    backend.save(str(file))
    with pytest.raises(UserError, match="gives another tokenizer"):
        inputs_for_writing(config)


def test_a_run_whose_vocabulary_an_earlier_release_misread_keeps_its_ids_and_a_new_run_does_not(tmp_path, capsys):
    file = scripts.write_vocab_txt(tmp_path / "given", lowercase=True)
    corpus = write_lines(tmp_path / "a.txt", ["schön"])
    config = tiny(corpus, tmp_path / "run", f"tokenizer.source={file}")
    scripts.write_beside(file, tokenizer_config={"do_lower_case": True})
    begin_run(config, tmp_path / "run")

    # It is as if the release that began the run had ignored this setting.
    scripts.write_beside(file, tokenizer_config={"do_lower_case": True, "strip_accents": False})
    with pytest.raises(UserError, match="gives another tokenizer"):
        inputs_for_writing(config)
    (tmp_path / "run/tokenizer/origin.json").unlink()
    kept = inputs_for_writing(config).tokenizer
    assert kept.decode(kept.encode(["schön"])[0]) == "schon"
    assert "keeps the tokenizer that it began with" in capsys.readouterr().err

    [record] = all_records(plan_for(config).dataset.train)
    assert kept.decode(record) == "schön"

    tokens = file.read_text().splitlines()
    write_lines(file, [*tokens[:5], *reversed(tokens[5:])])
    with pytest.raises(UserError, match="gives another tokenizer"):
        inputs_for_writing(config)
