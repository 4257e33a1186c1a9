"""What fine-tuning scripts ask of a tokenizer. It imports only Transformers, so that it runs under version 4 too."""

import json
import sys

import transformers


def answers(folder, class_name, options, texts):
    tokenizer = getattr(transformers, class_name).from_pretrained(folder, **options)
    first, second = texts[:2]
    found = {
        "size": len(tokenizer),
        "ids": tokenizer(texts).input_ids,
        "pair": tokenizer(first, second, return_special_tokens_mask=True, return_token_type_ids=True).data,
        "truncated": tokenizer(" ".join(texts), truncation=True, max_length=12).input_ids,
        "padded": tokenizer([first, " ".join(texts[:3])], padding=True, return_token_type_ids=False).data,
    }
    # Without a prefix space, Transformers 4's RobertaTokenizerFast refuses words.
    if options.get("add_prefix_space") or not type(tokenizer).__name__.startswith("Roberta"):
        found["words"] = tokenizer(first.split() + second.split(), is_split_into_words=True).input_ids
    if tokenizer.is_fast:
        found["offsets"] = tokenizer(first, return_offsets_mapping=True).offset_mapping
    return json.loads(json.dumps(found))


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.")
    print(json.dumps([answers(*question) for question in json.load(sys.stdin)]))
