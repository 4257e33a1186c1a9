def drop_moths(text):
    return None if "moth" in text else text


def hide_a_token(row, rng, tokenizer):
    row["input_ids"][rng.integers(1, 4)] = tokenizer.unk_token_id
    return row
