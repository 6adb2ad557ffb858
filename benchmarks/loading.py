"""How the time and memory of `anychip train` grow with the rows in its file.

    python benchmarks/loading.py [--formats csv json] [--rows 100000 1000000]

Each run reads, splits and tokenizes a file with an empty cache, and takes one step with a tiny model. Its time is CPU
time, less that of a run on 100 rows. Its memory is the whole process's peak, torch and the mapped cache included.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

WORDS = [f"w{number}" for number in range(2000)]
FORMATS = ("csv", "json", "jsonl", "parquet", "txt")


def write_model(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(["<e>", *WORDS])}, "<e>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<e>").save_pretrained(folder)
    config = transformers.GPT2Config(vocab_size=len(WORDS) + 1, n_positions=128, n_embd=16, n_layer=1, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def write_rows(path, count):
    """Texts of 20 words, or about 110 characters."""
    rng = random.Random(0)
    rows = ({"text": " ".join(rng.choices(WORDS, k=20)), "label": f"class {n % 10}"} for n in range(count))
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        with pq.ParquetWriter(path, pa.schema({"text": pa.string(), "label": pa.string()})) as writer:
            while some := list(islice(rows, 50_000)):
                writer.write_table(pa.Table.from_pylist(some))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["text", "label"])
            csv.writer(file).writerows(row.values() for row in rows)
        elif path.suffix == ".json":
            file.writelines(f"{',' if n else '['}{json.dumps(row)}" for n, row in enumerate(rows))
            file.write("]")
        else:
            file.writelines(f"{row['text'] if path.suffix == '.txt' else json.dumps(row)}\n" for row in rows)


def measure(model, form, count):
    """CPU seconds, and peak megabytes."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        write_rows(file := Path(scratch, f"rows.{form}"), count)
        flags = [f"--model={model}", f"--train-file={file}", f"--output-dir={scratch}/out", f"--cache-dir={scratch}"]
        flags += [f"--task={'causal-lm' if form == 'txt' else 'text-classification'}", "--max-steps=1"]
        command = [sys.executable, "-m", "anychip", "train", *flags, "--max-eval-rows=10"]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log, env=environment).pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--rows", nargs=2, type=int, default=[100_000, 1_000_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as model:
        write_model(model)
        start, memory = measure(model, "csv", 100)
        print(f"100 rows: {start:.1f} s, {memory:.0f} MB", flush=True)
        for form in options.formats:
            (few, few_memory), (many, many_memory) = (measure(model, form, count) for count in options.rows)
            print(
                f"{form:8} {options.rows[0]} rows: {few - start:.1f} s, {few_memory:.0f} MB; {options.rows[1]} rows: "
                f"{many - start:.1f} s, {many_memory:.0f} MB; {(many - start) / (few - start):.1f} times the time",
                flush=True,
            )


if __name__ == "__main__":
    main()
