"""Turn a pretrained model into a sink model, and measure what that costs and what it gains.

    python benchmarks/sink_model.py --parts fidelity
    python benchmarks/sink_model.py --model HuggingFaceTB/SmolLM2-135M-Instruct --parts fidelity --chats

The first half of the text fits, calibrates and trains, and the second half is scored. A paragraph that
comes again is left out. The stock model reads the prefix of `hf.absorb` first, and the sink model does not.

fidelity     The sink model's distance from the stock model on prose, code and chat.
int8         ONNX Runtime's static int8, with one scale for each tensor of activations.
fine-tuning  Outliers while AdamW trains every weight, on one row of 64 tokens a step.
streaming    One long text through a rolling cache, with nothing pinned and as StreamingLLM reads it.
"""

import argparse
import copy
import functools
import json
import math
import time

import torch
from helpers import pretrained, rolling, sink_study
from helpers.common import markdown, non_empty, non_negative_float, positive
from helpers.output import output_folder
from helpers.passages import passages
from helpers.text_file import add_text_arguments, read_text

import quiet_attention as qa

MODELS = ("stock", "sink")
LENGTH, TRAINING_LENGTH, LONG = 128, 64, 1024
STRETCHES = 6  # The parts of a stream that are scored apart.
FORMATS = {"largest activation": ",.0f", "largest kurtosis": ",.0f", "sink rate": ".1%"}


class Study:
    """The models and the text. Making one checks them, so that no part fails after an hour of others."""

    def __init__(self, args):
        self.args = args
        text = "\n\n".join(dict.fromkeys(read_text(args.text, args.encoding).split("\n\n")))
        self.tokenizer, self.stock = pretrained.load(args.model, "cpu")
        pretrained.check_length(self.stock, LONG, flag="this example")
        if "streaming" in args.parts:
            rolling.check_family(self.stock)
        ids = torch.tensor(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        needed = 2 * max(16 * LENGTH, args.stream + 1 if "streaming" in args.parts else 0)
        if len(ids) < needed:
            raise ValueError(f"the text is too short: it has {len(ids)} tokens, and {needed} are needed")
        self.seen, self.unseen = ids.tensor_split(2)
        self.calibration = spread_rows(self.seen, 16, LENGTH)
        self.held_out = spread_rows(self.unseen, 8, LENGTH)
        self.prefix = list(qa.hf.absorb(copy.deepcopy(self.stock)).absorbed.prefix)
        others, scored = passages(self.tokenizer)
        self.code, self.chat = self.rows_of(scored, "code")[::3], self.rows_of(scored, "chat")[::3]
        chats = [row for index, row in enumerate(self.rows_of(scored, "chat")) if index % 3]
        self.fitted = chats + self.rows_of(others, "chat") if args.chats else self.calibration
        self.sink_model = functools.cache(self.fit)
        if args.only != "stock":
            self.sink_model(args.window if set(args.parts) == {"streaming"} else None)

    def rows_of(self, passages, kind):
        """Each passage of this kind as a row, without the prefix that a tokenizer or template adds."""
        rows, count = [x.prompt + x.reply for x in passages if x.kind == kind], len(self.prefix)
        return [torch.tensor(row[count:] if row[:count] == self.prefix else row) for row in rows]

    def fit(self, window):
        absorbed = qa.hf.absorb(copy.deepcopy(self.stock), self.prefix, window=window)
        start = time.process_time()
        sink_model, report = qa.hf.to_sink_model(absorbed, [row[None] for row in self.fitted])
        print(f"{report}\nThat took {time.process_time() - start:.0f} s of CPU time.\n")
        return sink_model

    def model(self, name):
        """The model of this name, and the tokens that it wants in front of a text."""
        return (self.stock, self.prefix) if name == "stock" else (self.sink_model(None), [])

    def fidelity(self, name):
        if name == "stock":
            return
        compare = functools.partial(sink_study.fidelity, self.stock, self.prefix, self.sink_model(None))
        texts = {
            "prose": self.held_out,
            "long prose": [self.unseen[: LONG - len(self.prefix)]],
            "code": self.code,
            "chat": self.chat,
        }
        for text, rows in texts.items():
            yield {"text": text, **compare(rows)}
        yield {"text": "chat, with the prefix left in", **compare(self.chat, given=self.prefix)}

    def int8(self, name):
        with torch.no_grad():
            references = [sink_study.log_probabilities(self.stock, self.prefix, row) for row in self.held_out]
        return sink_study.static_int8(*self.model(name), self.calibration[::2], self.held_out, references)

    def fine_tuning(self, name):
        rows = spread_rows(self.seen, self.args.steps, TRAINING_LENGTH)
        return sink_study.fine_tune(*self.model(name), rows, self.held_out, self.args.steps, self.args.lr)

    def streaming(self, name):
        ids, window, stretch = (
            self.unseen[: self.args.stream + 1],
            self.args.window,
            math.ceil(self.args.stream / STRETCHES),
        )
        if name == "stock":
            return sink_study.stream_stock(self.stock, self.prefix, ids, window, stretch)
        return sink_study.stream_sink_model(self.sink_model(window), ids, stretch)


PARTS = {
    "fidelity": Study.fidelity,
    "int8": Study.int8,
    "fine-tuning": Study.fine_tuning,
    "streaming": Study.streaming,
}


def spread_rows(ids, count, length):
    """Up to `count` rows that do not overlap, from all over the text."""
    rows = ids[: len(ids) // length * length].view(-1, length)
    return rows[torch.linspace(0, len(rows) - 1, min(count, len(rows))).round().long()]


def table(rows):
    def cell(column, value):
        return format(value, FORMATS.get(column, ".3f" if "KL" in column else ".2f"))

    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [
        {key: cell(key, x) if isinstance(x, float) else str(x) for key, x in row.items()} for row in rows
    ]
    return markdown([columns, *([row.get(column, "") for column in columns] for row in cells)])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=non_empty, default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    parser.add_argument("--only", choices=MODELS, help="measure one of the two models")
    parser.add_argument("--chats", action="store_true", help="fit to chats, and not to the text")
    add_text_arguments(parser)
    parser.add_argument("--steps", type=positive, default=200, help="of fine-tuning; default: 200")
    parser.add_argument("--lr", type=non_negative_float, default=1e-4, help="at its peak; default: 1e-4")
    parser.add_argument("--stream", type=positive, default=12288, help="tokens to stream; default: 12288")
    parser.add_argument("--window", type=positive, default=256, help="keys in the cache; default: 256")
    parser.add_argument("--out", type=non_empty, help="a folder; default: runs/sink-model")
    args = parser.parse_args(argv)
    if not 4 < args.window < args.stream:
        parser.error(f"--window must be above 4 and below --stream, got {args.window} and {args.stream}")
    if args.only == "stock" and "fidelity" in args.parts:
        parser.error("fidelity needs the sink model, so --only stock needs --parts without it")
    file = output_folder(args.out, "runs/sink-model", writes=["sink_model.json"]) / "sink_model.json"

    results = {}
    try:
        study = Study(args)
        for part in dict.fromkeys(args.parts):
            rows = results[part] = []
            for name in [args.only] if args.only else MODELS:
                for row in PARTS[part](study, name):
                    rows.append({"model": name, **row})
                    # Saving every row keeps what a run has measured if it is stopped.
                    draft = file.with_suffix(".draft")
                    draft.write_text(json.dumps({"settings": vars(args), "results": results}, indent=1))
                    draft.replace(file)
            print(part, table(rows), sep="\n\n", end="\n\n", flush=True)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from error
    print(f"Saved {file}")


if __name__ == "__main__":
    main()
