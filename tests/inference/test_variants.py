import pytest
import torch
import transformers

from mlm_tpu import UserError
from mlm_tpu.inference.runner import Runner
from mlm_tpu.inference.variants import VariantScorer, parse_variants, read_wild_type
from tests.evaluation.reference import masked_marginal, placement, protein, protein_model
from tests.hf import pytorch
from tests.hf.models import export
from tests.support import assert_close, write_lines

WILD_TYPE = protein(100)


def parse(texts, wild_type=WILD_TYPE, offset=0):
    return parse_variants(texts, wild_type, lambda index: f"line {index + 1}", offset)


def to_alanine(*positions, offset=0):
    return [f"{WILD_TYPE[position - 1]}{position + offset}A" for position in positions]


@torch.no_grad()
def test_a_long_wild_type_gets_a_window_and_one_pass_for_each_position(tmp_path):
    network, weights, tokenizer = protein_model()
    folder = export(tmp_path / "hf", network.spec, weights, tokenizer)
    theirs = pytorch.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    runner = Runner(network.spec, placement())
    passes = []
    run = runner.log_probabilities
    runner.log_probabilities = lambda weights, queries: run(weights, (passes.append(q) or q for q in queries))
    scorer = VariantScorer(runner, weights, tokenizer, WILD_TYPE)

    first, middle, last = singles = to_alanine(1, 50, 100)
    ours = [*scorer(parse(singles)), *scorer(parse([f"{first}:{last}", middle.lower()]))]

    starts = {first: 0, middle: 18, last: 38}  # The model takes 62 residues.
    expected = [masked_marginal(*theirs, WILD_TYPE[start : start + 62], text, start) for text, start in starts.items()]
    assert_close(ours, [*expected, expected[0] + expected[2], expected[1]], 1e-4)
    assert len(passes) == 3
    with pytest.raises(UserError, match="line 1: the variant has 'J', for which the tokenizer has no token"):
        scorer(parse([first[:-1] + "J"]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("M1", "is not a variant"),
        ("M1*", "is not a variant"),
        ("M1A:", "is not a variant"),
        ("M1A:M1C", "names position 1 twice"),
        ("M0A", "lies outside the wild type, whose positions are 1 to 4"),
        ("V5A", "lies outside"),
        ("W2A", "disagrees with the wild type, which has K at position 2.\n.*no offset makes them agree"),
    ],
)
def test_a_bad_variant_is_refused_with_its_line(text, message):
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        parse(["K2A", text], "MKLV")


def test_no_offset_is_offered_from_one_typo():
    with pytest.raises(UserError, match="Correct the variant"):
        parse(["K3A"], "MKLV")


@pytest.mark.parametrize("offset", [-1, 23, 500])
def test_the_offset_that_is_offered_puts_the_variants_right(offset):
    shifted = to_alanine(*range(1, 40), offset=offset)
    with pytest.raises(UserError, match=rf"line 1: .*\nSet offset \(--offset\) to {offset}, .* 39 of the 39"):
        parse(shifted)
    assert parse(shifted, offset=offset) == parse(to_alanine(*range(1, 40)))


def test_one_mistake_among_many_is_not_blamed_on_the_offset():
    with pytest.raises(UserError, match=r"line 40: .*\nCorrect or remove the variant: 39 of the 40"):
        parse([*to_alanine(*range(1, 40)), "X70A"])


def test_a_wild_type_is_one_fasta_entry(tmp_path):
    assert read_wild_type(str(write_lines(tmp_path / "a.fasta", [">a", "mkl", "V*"])), "key") == "MKLV"
    with pytest.raises(UserError, match="several FASTA entries"):
        read_wild_type(str(write_lines(tmp_path / "b.fasta", [">a", "MK", ">b", "ML"])), "key")
    with pytest.raises(UserError, match="no FASTA sequence"):
        read_wild_type(str(write_lines(tmp_path / "c.fasta", [">a"])), "key")
