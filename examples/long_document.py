"""Print the personal data that openai/privacy-filter finds in a long text, in one pass.

    python examples/long_document.py FILE

The model is a download of 2.8 GB. A text of 32,000 tokens takes a minute or two on a CPU.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

import quiet_attention.hf  # noqa: F401  This registers "fused_sinks".

MODEL = "openai/privacy-filter"


def spans(labels, offsets):
    """Each find as [kind, start, stop]. A label is O for nothing, or a place and a kind, as in B-secret."""
    found, is_open = [], False
    for label, (start, stop) in zip(labels, offsets, strict=True):
        place, _, kind = label.partition("-")  # The places are Begin, Inside, End and Single.
        if is_open and place in "IE" and kind == found[-1][0]:
            found[-1][2] = stop
        elif kind:
            found.append([kind, start, stop])
        is_open = place in "BI"
    return found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, help="a text file")
    parser.add_argument("--encoding", default="utf-8-sig", help="of that file; default: UTF-8")
    args = parser.parse_args()
    try:
        text = args.file.read_text(args.encoding)
    except (OSError, LookupError) as error:
        parser.error(str(error))
    except UnicodeError as error:
        parser.error(
            f"{args.file} is not in that encoding ({error}): pass --encoding, such as utf-16 or cp1252"
        )
    if not text.strip() or "\0" in text:
        parser.error(f"{args.file} must hold text, got none or zero bytes: if it is UTF-16, pass --encoding")

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    most = tokenizer.model_max_length
    too_long = f"{args.file} must have at most {most:,} tokens, which is all that the model takes: split it"
    if len(text) > 128 * most:  # No token has more characters, so this needs no tokenizing.
        parser.error(too_long)
    tokens = tokenizer(text, return_offsets_mapping=True, verbose=False)
    if len(tokens.input_ids) > most:
        parser.error(f"{too_long}, got {len(tokens.input_ids):,}")

    model = AutoModelForTokenClassification.from_pretrained(MODEL, attn_implementation="fused_sinks")
    with torch.no_grad():
        best = model(torch.tensor([tokens.input_ids])).logits[0].argmax(-1)
    for kind, start, stop in spans([model.config.id2label[x] for x in best.tolist()], tokens.offset_mapping):
        found = text[start:stop].strip()
        line = text.count("\n", 0, text.index(found, start)) + 1
        print(f"line {line}: {kind} {found!r}")


if __name__ == "__main__":
    main()
