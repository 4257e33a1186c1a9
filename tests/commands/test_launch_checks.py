"""`launch` refuses, before a slice is paid for, what would fail on it, and nothing that would train."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time

import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file

import mlm_tpu
from mlm_tpu import Interrupted, UserError, console
from mlm_tpu.commands.export import export_run
from mlm_tpu.commands.launch_checks import check_in_cloud, check_offline
from mlm_tpu.commands.prepare import prepare
from mlm_tpu.commands.stages.model_source import open_model
from mlm_tpu.config.presets import PRESETS
from mlm_tpu.tpu import boot_disk
from mlm_tpu.tpu.chips import Slice
from tests.commands.model_hub import ModelHub
from tests.isolation import isolated
from tests.readers.hub_server import REPOSITORY
from tests.stored import variants
from tests.support import ROOT, sentences, write_lines

STORED = ROOT / "tests" / "stored"
SLICE = Slice.named("v5e-4")
MODEL = "owner/model"
DATA_SET = f"hf://{REPOSITORY}"
WITH_TOKEN = "launch.env={HF_TOKEN: workers-token}"
BERT = {"model_type": "bert", "vocab_size": 330, "num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2}
UNTIED_T5 = {"model_type": "t5", "tie_word_embeddings": False}
CLASSIFIER = {"architectures": ["BertForSequenceClassification"]}
CLASSIFY = ("objective.name=classification", "data.label=y")
PAIRS = (
    f"evaluations=[{{name: e, kind: minimal_pairs, path: {{path: '{DATA_SET}', split: train}}, column: a, pair: b}}]"
)
# Each layer has 4 x 4096^2 weights for attention and 2 x 4096 x 16384 for its FFN: 4.83 billion in all.
LARGE = "model={layers: 24, width: 4096, heads: 32, ffn: 16384}"


@pytest.fixture
def warnings(monkeypatch):
    given = []
    monkeypatch.setattr(console, "warn", given.append)
    return given


@pytest.fixture
def config_with(corpus, tmp_path):
    """The default model. Folders on this machine stand for the bucket."""
    file = write_lines(tmp_path / "my.yaml", [f"data: {{train: {corpus}}}"])
    folders = [f"output_dir={tmp_path / 'run'}", f"data.cache_dir={tmp_path / 'cache'}"]
    return lambda *overrides: mlm_tpu.load_config(file, [*folders, *overrides])


@pytest.fixture
def offline(config_with):
    return lambda slice_name, *overrides: check_offline(config_with(*overrides), Slice.named(slice_name))


def test_a_mesh_that_does_not_divide_the_slice_is_refused_offline(offline):
    with pytest.raises(UserError, match="does not divide the 64 device"):
        offline("v5e-64", "mesh.fsdp=7")


@pytest.mark.parametrize(("fsdp", "gib"), [(1, 55.7), (2, 27.9)])
def test_weights_and_adams_moments_that_cannot_fit_are_refused_offline(offline, fsdp, gib):
    """With 131 million embeddings and 17 million in the head, 12 bytes for each parameter come to 55.7 GiB."""
    with pytest.raises(UserError, match="on each device of v5e-64, which has 16") as refusal:
        offline("v5e-64", LARGE, f"mesh.fsdp={fsdp}")
    assert float(str(refusal.value).split(" GiB")[0].split()[-1]) == pytest.approx(gib, abs=0.1)


@pytest.mark.parametrize(
    ("slice_name", "remedy"),
    [("v5e-64", "mesh.fsdp=4"), ("v5e-64", "mesh.tensor=4"), ("v6e-64", "optimizer.name=adafactor")],
)
def test_each_remedy_makes_the_state_fit(offline, slice_name, remedy):
    offline(slice_name, LARGE, remedy)


def test_a_v6e_has_the_memory_that_its_compiler_reports():
    assert Slice.named("v6e-8").device_memory / 2**30 == 31.25  # "Used 33.10G of 31.25G hbm"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["batch.tokens=8192"], ["16 row(s)", "75% of its work", "batch.tokens=32768"]),
        (["batch.tokens=40960"], ["80 row(s)", "38% of its work", "batch.tokens=65536"]),
        (["data.disk_limit_gb=300"], ["data.disk_limit_gb is 300", "100 GiB"]),
        (["batch.tokens=8192", "mesh.tensor=4"], []),
        (["data.disk_limit_gb=300", "launch.gcloud_flags=[--data-disk=source=d]"], []),
    ],
)
def test_what_trains_but_wastes_the_slice_is_a_warning(offline, warnings, overrides, expected):
    offline("v5e-64", "model.init_from=owner/model", *overrides)
    assert len(warnings) == bool(expected)
    assert all(text in warnings[0] for text in expected)


@pytest.mark.slow
def test_every_preset_suits_its_own_slice(warnings):
    configs = [mlm_tpu.load_config(name, ["data.train=gs://b/c"]) for name in PRESETS]
    with_slice = [config for config in configs if config.launch.tpu]
    assert len(with_slice) > 5
    with_slice.append(
        mlm_tpu.load_config("finetune", ["data.train=gs://b/c", "model.init_from=a/b", "launch.tpu=v5e-4"])
    )
    for config in with_slice:
        check_offline(config, Slice.named(config.launch.tpu))
    assert warnings == []


@pytest.fixture
def hub(monkeypatch, tmp_path, tokenizers):
    """It has a small BERT and a data set. This machine is logged in, as a user's laptop is."""
    tokenizers["bert"].save(tmp_path / "tokenizer")
    files = {name: (tmp_path / "tokenizer" / name).read_bytes() for name in ("tokenizer.json", "tokenizer_config.json")}
    records = "".join(json.dumps({"text": record}) + "\n" for record in sentences(50))
    with ModelHub().serving_libraries(monkeypatch, tmp_path) as server:
        server.models[MODEL] = files | {"config.json": json.dumps(BERT).encode(), "model.safetensors": b"weights"}
        server.push({"train.json.gz": gzip.compress(records.encode())})
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(write_lines(tmp_path / "token", ["laptops-token"])))
        monkeypatch.setenv("HF_TOKEN", "laptops-token")
        yield server


@pytest.mark.parametrize("access", ["gated", "private"])
@pytest.mark.parametrize("key", ["model.init_from", "tokenizer.source", "data.train"])
def test_the_hub_is_asked_with_the_workers_token_and_never_with_this_machines(hub, config_with, key, access):
    name = REPOSITORY if key == "data.train" else MODEL
    setting = f"{key}={DATA_SET if key == 'data.train' else MODEL}"
    getattr(hub, access)[name] = "workers-token"
    check_in_cloud(config_with(setting, WITH_TOKEN), SLICE)  # This machine has copies from now on.

    remedy = "Accept its terms" if access == "gated" else "If it is private"
    with pytest.raises(UserError, match=rf"^{key}: .*{name}.*\n.*{remedy}.*HF_TOKEN.* in launch\.env"):
        check_in_cloud(config_with(setting), SLICE)
    assert hub.tokens_seen == {"workers-token", ""}
    assert os.environ["HF_TOKEN"] == "laptops-token"
    assert not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN
    assert ("model", "model.safetensors") not in hub.requests
    assert hub.counts()["cdn"] == 0


@pytest.mark.parametrize(
    ("overrides", "key"), [([*CLASSIFY, f"data.train={DATA_SET}"], "data.train"), ([PAIRS], "Evaluation e: path")]
)
def test_a_gated_data_set_that_has_no_token_store_needs_the_workers_token(hub, config_with, overrides, key):
    hub.gated[REPOSITORY] = "workers-token"
    check_in_cloud(config_with(f"model.init_from={MODEL}", *overrides, WITH_TOKEN), SLICE)
    with pytest.raises(UserError, match=f"^{key}: {REPOSITORY} is gated"):
        check_in_cloud(config_with(f"model.init_from={MODEL}", *overrides), SLICE)


def test_an_outage_of_the_hub_is_not_blamed_on_the_name(hub, config_with, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    hub.outage = ("", 503)
    with pytest.raises(Interrupted, match=rf"model\.init_from: {MODEL} cannot be checked.*503"):
        check_in_cloud(config_with(f"model.init_from={MODEL}"), SLICE)


def test_a_gated_data_set_that_is_prepared_needs_no_token(hub, config_with, tmp_path, warnings):
    hub.gated[REPOSITORY] = "laptops-token"
    config = config_with(f"data.train={DATA_SET}", f"tokenizer.source={tmp_path / 'tokenizer'}")
    prepare(config)
    hub.tokens_seen.clear()
    warnings.clear()
    check_in_cloud(config, SLICE)
    assert (hub.tokens_seen, warnings) == (set(), [])


@pytest.mark.parametrize("variable", ["HF_ENDPOINT: 'https://mirror.example'", "HF_HUB_OFFLINE: '1'"])
def test_a_token_for_another_hub_is_not_sent_to_this_one(hub, config_with, warnings, variable):
    check_in_cloud(config_with("model.init_from=only/there", f"launch.env={{HF_TOKEN: secret, {variable}}}"), SLICE)
    assert hub.tokens_seen == set()
    assert "not checked" in warnings[0]


@pytest.mark.parametrize(
    ("overrides", "hf_config", "message"),
    [
        (["model.init_from=owner/mdoel"], {}, "no owner/mdoel"),
        (["tokenizer.source=owner/mdoel"], {}, "no owner/mdoel"),
        ([f"data.test={DATA_SET}"], {}, "has no split 'test'"),
        (["mesh.tensor=4"], {}, r"mesh.tensor \(4\) does not divide model.heads \(2\)"),
        (["model.layers=3"], {}, "model.init_from has 2"),
        ([], {"max_position_embeddings": 32}, "positions for 32 tokens"),
        ([], {"vocab_size": 100}, "has 100 embedding rows"),
        (["model.tie_word_embeddings=true"], UNTIED_T5, "model.init_from has False"),
        ([], CLASSIFIER, "has a classification head, but masked_lm needs"),
        ([*CLASSIFY, "train.best_metric=spearman"], {}, "one of: loss, accuracy, f1, mcc, f1_micro"),
        ([*CLASSIFY, PAIRS], {}, "Evaluation e: minimal_pairs needs a masked LM"),
        (["objective.name=text_to_text", "data.label=y"], {}, "does not suit a bert model"),
        ([], {"model_type": "llama"}, "is a llama model"),
        ([], {"num_hidden_layers": 48, "hidden_size": 4096}, "optimizer state alone"),
    ],
)
def test_a_name_or_a_model_that_cannot_train_is_refused(hub, config_with, overrides, hf_config, message):
    hub.models[MODEL]["config.json"] = json.dumps(BERT | hf_config).encode()
    with pytest.raises(UserError, match=message):
        check_in_cloud(config_with(f"model.init_from={MODEL}", *overrides), SLICE)


@pytest.mark.parametrize(
    ("file", "message"),
    [("model.safetensors", "has no model.safetensors"), ("config.json", "holds no config.json")],
)
def test_a_model_that_lacks_a_file_is_refused(hub, config_with, file, message):
    del hub.models[MODEL][file]
    with pytest.raises(UserError, match=message):
        check_in_cloud(config_with(f"model.init_from={MODEL}"), SLICE)


def test_a_tokenizer_without_the_objectives_tokens_is_refused(hub, config_with):
    with pytest.raises(UserError, match="needs 28 sentinels"):
        check_in_cloud(config_with(f"tokenizer.source={MODEL}", "model.arch=t5"), SLICE)


def test_a_download_that_outgrows_the_boot_disk_is_refused_unless_a_disk_is_attached(hub, config_with, warnings):
    files = hub.models[MODEL]
    files["model.safetensors.index.json"] = files.pop("model.safetensors")
    for shard in ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"):
        files[shard] = b""
        hub.listed_sizes[shard] = 60 * 10**9
    with pytest.raises(UserError, match=r"120\.0 GB for model\.init_from.* 100 GiB"):
        check_in_cloud(config_with(f"model.init_from={MODEL}"), SLICE)
    check_in_cloud(config_with(f"model.init_from={MODEL}", "launch.gcloud_flags=[--data-disk=source=d]"), SLICE)
    assert "The disk may fill" in warnings[-1]


def test_a_hook_that_only_the_workers_can_load_is_not_refused(config_with, warnings):
    hook = "data.transform=their_package:clean"
    with pytest.raises(UserError, match="their_package:clean does not load"):
        check_in_cloud(config_with(hook), SLICE)
    check_in_cloud(config_with(hook, "launch.packages=[their-package]"), SLICE)
    assert ["not checked" in warning for warning in warnings] == [True]
    with pytest.raises(UserError, match="no file is found"):
        check_in_cloud(config_with(hook, "launch.packages=[their-package]", "data.train=/no/such.txt"), SLICE)


@pytest.fixture
def disk_needs(monkeypatch):
    needs = []
    monkeypatch.setattr(boot_disk, "require_room", lambda config, given: needs.append(given))
    return needs


@pytest.mark.parametrize("hf_config", [{}, CLASSIFIER])
def test_fine_tuning_counts_its_own_head_and_no_token_store(hub, config_with, warnings, disk_needs, hf_config):
    from transformers import BertConfig, BertForSequenceClassification

    hub.models[MODEL]["config.json"] = json.dumps(BERT | hf_config).encode()
    settings = [f"model.init_from={MODEL}", "objective.labels=[a, b, c]", "train.best_metric=f1_micro"]
    check_in_cloud(config_with(*CLASSIFY, *settings), SLICE)
    parameters = BertForSequenceClassification(BertConfig(**BERT, num_labels=3)).num_parameters()
    assert (disk_needs[0].export, disk_needs[0].stores, warnings) == (4 * parameters, 0, [])


@pytest.fixture(scope="module")
def exported_run(tmp_path_factory):
    run = shutil.copytree(STORED / "format-2" / "run", tmp_path_factory.mktemp("exported") / "run")
    export_run(str(run), str(run / "hf"), wanted_step=None)
    return run


@pytest.mark.parametrize("name", ["", "@9", "/hf"])
def test_a_run_or_a_folder_to_start_from_takes_the_disk_of_its_weights(config_with, exported_run, disk_needs, name):
    check_in_cloud(config_with(*CLASSIFY, f"model.init_from={exported_run}{name}"), SLICE)
    weights = exported_run / "hf" / "model.safetensors"
    tensor_bytes = sum(tensor.nbytes for tensor in load_file(weights).values())
    assert disk_needs[0].download == (weights.stat().st_size if name == "/hf" else tensor_bytes)


@pytest.mark.parametrize(("name", "removed"), [("@7", []), ("/tokenizer@9", []), ("", ["checkpoints"])])
def test_a_run_without_the_step_to_start_from_is_refused_in_the_words_of_train(config_with, tmp_path, name, removed):
    run = shutil.copytree(STORED / "format-2" / "run", tmp_path / "base", ignore=shutil.ignore_patterns(*removed))
    with pytest.raises(UserError) as by_launch:
        check_in_cloud(config_with(*CLASSIFY, f"model.init_from={run}{name}"), SLICE)
    with pytest.raises(UserError) as by_train:
        open_model(f"{run}{name}")
    assert str(by_launch.value) == str(by_train.value)


def test_a_fine_tuning_run_resumes_without_its_base_but_not_on_other_rows(
    config_with, exported_run, tmp_path, warnings
):
    base = shutil.copytree(exported_run / "hf", tmp_path / "base")
    lines = ["text,y", *(f"{text},{len(text) % 2}" for text in sentences(30))]
    rows = write_lines(tmp_path / "rows.csv", lines)
    config = config_with(*CLASSIFY, f"model.init_from={base}", f"data.train={rows}", "train.steps=9")
    prepare(config)
    (tmp_path / "run" / "checkpoints" / "4" / "state").mkdir(parents=True)
    shutil.rmtree(base)
    warnings.clear()
    check_in_cloud(config, SLICE)
    assert warnings == []
    write_lines(rows, lines[:-1])
    with pytest.raises(UserError, match=r"data\.train holds other records"):
        check_in_cloud(config, SLICE)


@pytest.mark.parametrize("key", ["path", "train", "wild_type"])
def test_an_evaluation_with_a_missing_file_is_refused(config_with, tmp_path, key):
    files = {name: write_lines(tmp_path / f"{name}.txt", [">a", "MKV"]) for name in ("path", "train", "wild_type")}
    evaluations = [
        {"name": "e1", "kind": "linear_probe", "label": "y", "path": str(files["path"]), "train": str(files["train"])},
        {
            "name": "e2",
            "kind": "variants",
            "label": "y",
            "path": str(files["path"]),
            "wild_type": str(files["wild_type"]),
        },
    ]
    config = config_with(f"evaluations={json.dumps(evaluations)}", "tokenizer.source=protein")
    check_in_cloud(config, SLICE)
    files[key].unlink()
    with pytest.raises(UserError, match=rf"^Evaluation e.: {key}: no file is found"):
        check_in_cloud(config, SLICE)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The config of a copy of a run that a release stored at step 9, with its cache."""

    def stored(name, *overrides):
        if not (tmp_path / name).exists():
            monkeypatch.chdir(shutil.copytree(STORED / name, tmp_path / name))
        return mlm_tpu.load_config("my.yaml", ["train.steps=12", *overrides])

    return stored


def test_a_run_of_the_first_release_is_found_to_be_prepared(tmp_path, monkeypatch, warnings):
    file = STORED / "format-1-variants" / "t5-v1_1.yaml"
    variants.copy_inputs(file, tmp_path)
    monkeypatch.chdir(tmp_path)
    with tarfile.open(file.with_suffix(".tar.xz")) as archive:
        archive.extractall(filter="data")
    check_in_cloud(mlm_tpu.load_config("my.yaml", ["train.steps=1000"]), SLICE)
    assert warnings == []


@pytest.mark.parametrize(
    "override",
    ["seed=1", "model.layers=3", "data.max_records=5", "train.steps=3", "optimizer.b1=0.5"],
)
def test_a_run_that_cannot_resume_is_refused_in_the_words_of_train(stored, override):
    config = stored("format-2", "train.steps=9", override)
    with pytest.raises(UserError, match=r"\nChoose another output_dir\.$") as by_launch:
        check_in_cloud(config, SLICE)
    with pytest.raises(UserError) as by_train:
        mlm_tpu.train(config)
    assert str(by_launch.value).splitlines()[:-1] == str(by_train.value).splitlines()[:-1]


def test_a_run_with_no_step_left_gets_a_warning(stored, warnings):
    check_in_cloud(stored("format-2", "train.steps=9"), SLICE)
    assert ["nothing to train" in warning for warning in warnings] == [True]


def test_a_folder_of_other_files_is_refused(config_with, tmp_path):
    write_lines(tmp_path / "run" / "metrics.jsonl", ["{}"])
    with pytest.raises(UserError, match="not from a run of mlm-tpu"):
        check_in_cloud(config_with(), SLICE)


def test_only_a_run_of_the_first_release_needs_room_for_its_whole_store(stored, monkeypatch):
    store_bytes = sum(file.stat().st_size for file in (STORED / "format-1" / "cache" / "stores").glob("*/*"))
    export_bytes = 4 * json.loads((STORED / "format-1" / "run" / "summary.json").read_text())["parameters"]
    monkeypatch.setattr(boot_disk, "FREE_BYTES", store_bytes + export_bytes)
    check_in_cloud(stored("format-1"), SLICE)

    monkeypatch.setattr(boot_disk, "FREE_BYTES", store_bytes + export_bytes - 1)
    with pytest.raises(UserError, match="a whole copy of the token store"):
        check_in_cloud(stored("format-1", "data.disk_limit_gb=1e-9"), SLICE)
    monkeypatch.setattr(boot_disk, "FREE_BYTES", export_bytes + 1)
    check_in_cloud(stored("format-2", "data.disk_limit_gb=1e-9"), SLICE)
    with pytest.raises(UserError, match="blocks of the token store"):
        check_in_cloud(stored("format-2"), SLICE)


def test_a_small_vocabulary_takes_one_byte_of_the_disk_for_each_token(config_with, tmp_path, disk_needs):
    proteins = ["MKV" + "A" * length for length in range(1, 21)]
    config = config_with(f"data.train={write_lines(tmp_path / 'proteins.txt', proteins)}", "tokenizer.source=protein")
    prepare(config)
    check_in_cloud(config, SLICE)
    assert disk_needs[0].stores == sum(map(len, proteins))


def test_with_c4_the_blocks_must_leave_room_for_the_export(config_with, warnings):
    def require_room(*overrides, is_estimate=False):
        needs = boot_disk.DiskNeeds(
            download=0, export=12 * 10**9, stores=317 * 10**9, copies_stores=False, is_estimate=is_estimate
        )
        boot_disk.require_room(config_with(*overrides), needs)

    require_room()
    with pytest.raises(UserError, match=r"Set data\.disk_limit_gb=79 or less"):
        require_room("data.disk_limit_gb=300")
    require_room("data.disk_limit_gb=79")
    assert warnings == []
    require_room("data.disk_limit_gb=300", is_estimate=True)
    assert "The disk may fill" in warnings[0]


@pytest.fixture(scope="module")
def in_bucket(tmp_path_factory):
    file = tmp_path_factory.mktemp("launch") / "outcomes.json"
    command = isolated(sys.executable, "-m", "tests.commands.launch_bucket", file)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(file.read_text())


@pytest.mark.slow
def test_what_stands_against_a_run_in_a_bucket_is_refused_with_its_cause(in_bucket):
    expected = {
        "mistyped data": "data.train: no file is found at gs://bucket/corpsu",
        "mistyped test data": "data.test: no file is found",
        "no output bucket": "The bucket of gs://bukcet/runs/a",
        "no cache bucket": "The bucket of gs://bukcet/cache",
        "no login": "gcloud auth application-default login",
        "read-only": "Access to gs://bucket/theirs/a",
        "unreadable data": "Access to gs://bucket/corpus",
        "resumed on other data": "data.train holds other records than it did",
        "resumed past its end": "at step 8, past the 7 steps",
        "fine-tuning no step": "has no checkpoint of step 9",
        "fine-tuning nothing": "gs://bucket/models holds no model",
        "fine-tuning an unreadable folder": "Access to gs://bucket/model",
    }
    errors = {name: outcome["error"] for name, outcome in in_bucket.items() if outcome.get("error")}
    assert errors.keys() == expected.keys()
    for name, cause in expected.items():
        assert cause in errors[name], name


@pytest.mark.slow
def test_there_is_a_warning_just_when_the_slice_would_have_to_tokenize(in_bucket):
    warned = {name for name, outcome in in_bucket.items() if "mlm-tpu prepare" in str(outcome.get("warnings"))}
    assert warned == {
        "unprepared",
        "another tokenizer",
        "another holdout",
        "one file, unprepared",
        "resumed on a changed file",
        "damaged digests",
    }


@pytest.mark.slow
def test_the_checks_read_no_corpus_or_weights_and_leave_nothing_behind(in_bucket):
    checks = {name: outcome for name, outcome in in_bucket.items() if name != "prepare"}
    assert in_bucket["prepare"]["corpus_reads"] > 0
    assert not any(outcome["weight_reads"] for outcome in checks.values())
    assert {name: (outcome["corpus_reads"], outcome["left_behind"]) for name, outcome in checks.items()} == {
        name: (0, []) for name in checks
    }
