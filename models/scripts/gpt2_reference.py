"""Has `transformers` produce the values that models/tests/models/published.rs compares with.

It rewrites models/tests/data/distilgpt2.npz. It needs torch and transformers, and downloads the model.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers

DATA = Path(__file__).parent.parent / "tests" / "data" / "distilgpt2.npz"
MODEL = "distilbert/distilgpt2"
# Some of its characters take several tokens.
PROMPT = "In 1905, Zoë's café in 東京 sold  tea 🍵 for $3.50.\nThe owner said that"
GREEDY_TOKENS = 32


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).float().eval()
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = model(ids).logits[0, -1]
        text = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=GREEDY_TOKENS)
    greedy = text[0, ids.shape[1] :]
    DATA.parent.mkdir(exist_ok=True)
    np.savez_compressed(
        DATA,
        prompt=np.frombuffer(PROMPT.encode(), np.uint8),
        ids=ids[0].numpy(),
        logits=logits.numpy(),
        greedy=greedy.numpy(),
    )
    print(f"transformers {transformers.__version__}, torch {torch.__version__}: {tokenizer.decode(text[0])!r}")


if __name__ == "__main__":
    main()
