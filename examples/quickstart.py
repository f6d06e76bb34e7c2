"""Tune MiniLM on real sentences that come one at a time, then embed sentences that it has not seen."""

import argparse
import logging

import torch
import transformers

import aitune.torch as ait

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The train leaves at noon.",
    "She planted tomatoes along the south wall.",
    "How do I reset my password?",
    "Heavy rain closed the mountain road for most of the weekend.",
    "Thanks!",
    "The committee postponed its vote until the budget figures could be checked again.",
    "A good knife makes cooking easier.",
    "Our orders have doubled since the shop moved next to the station.",
]
UNSEEN = [
    ["Where is my parcel?"],
    ["Yes.", "The museum is free on Sundays.", "No trains run after midnight."],
    ["After three days without wind, the crew gave up on the sails and rowed the last nine miles to the harbour."] * 5,
]


def minilm():
    """The model, and a function from sentences to its inputs."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModel.from_pretrained(MODEL)
    except OSError:
        print(f"{MODEL} could not be downloaded, so this uses its architecture with random weights.")
        tokenizer = transformers.ByT5Tokenizer()  # reads bytes, and needs no files
        model = transformers.BertModel(
            transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return model.eval().to(device), lambda texts: tokenizer(texts, padding=True, return_tensors="pt").to(device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time-budget-s", type=float, default=300, help="keep the best found in this time")
    budget = parser.parse_args().time_budget_s
    # transformers imports torchao, whose notes on optional kernels and on its enums read like errors.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)
    model, tokenize = minilm()

    fast = ait.optimize(model, [tokenize([sentence]) for sentence in SENTENCES], time_budget_s=budget)

    for inputs in map(tokenize, UNSEEN):
        with torch.no_grad():
            expected, actual = model(**inputs).last_hidden_state, fast(**inputs).last_hidden_state
        rows, length = inputs["input_ids"].shape
        print(f"Unseen input of {rows} x {length} tokens: error {(actual - expected).norm() / expected.norm():.1e}")
    stats = ait.stats(fast)
    print(f"Calls served by tuned code: {stats['tuned']}; by eager: {stats['fallback']}")
    report = ait.get_report(fast)
    if report.speedup is not None:
        doubt = "" if report.speedup_is_reliable else ", though this host's timings are noisy"
        print(f"The whole call runs at {report.speedup:.2f}x the speed of eager{doubt}.")


if __name__ == "__main__":
    main()
