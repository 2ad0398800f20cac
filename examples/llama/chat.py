"""Streams a small Llama's answer, with no PyTorch. It needs `pip install '.[llama]'`.

python examples/llama/chat.py "Why is the sky blue?" --device vulkan --int4
"""

import argparse
import itertools
import json
import sys
import time
from pathlib import Path

import ml_dtypes  # noqa: F401 - it teaches NumPy, and so `safetensors`, to read bf16
from huggingface_hub import snapshot_download
from model import Config, Llama, Sampling
from safetensors import safe_open
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import cubelet as cl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = (  # as that model was taught it
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
END = "<|im_end|>"


def load(name: str, dtype: cl.DType, **options) -> tuple[Llama, Tokenizer]:
    """`name` is a model's name on the hub, or a folder."""
    files = ["config.json", "tokenizer.json", "model*.safetensors"]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))
    config = Config.of(json.loads((folder / "config.json").read_text("utf-8")))
    shards = [safe_open(path, "numpy") for path in folder.glob("model*.safetensors")]
    homes = {key: shard for shard in shards for key in shard.keys()}  # noqa: SIM118 - no dict
    model = Llama(config, lambda key: homes[key].get_tensor(key), dtype, **options)
    return model, Tokenizer.from_file(str(folder / "tokenizer.json"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--device", help="cpu, cuda, vulkan or webgpu; by default the best")
    parser.add_argument("--dtype", choices=["f32", "f16", "bf16"], help="by default bf16 on cuda")
    parser.add_argument("--int4", action="store_true", help="quantise the matrices")
    parser.add_argument("--tokens", type=int, default=200, help="the most in the answer")
    parser.add_argument("--context", type=int, default=1024, help="the tokens that the cache holds")
    parser.add_argument("--temperature", type=float, default=0, help="0 takes the likeliest token")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.temperature < 0 or args.tokens < 1 or not 0 <= args.seed < 2**32:
        parser.error("expected a temperature of 0 or more, a token or more, and a seed of 32 bits")

    with cl.device(args.device) if args.device else cl.devices()[0] as device:
        dtype = getattr(cl, args.dtype or ("bf16" if device.name.startswith("cuda") else "f32"))
        options = {"int4": args.int4, "capacity": args.context}
        sampling = Sampling(args.temperature, seed=args.seed)
        model, tokenizer = load(args.model, dtype, sampling=sampling, **options)
        prompt, end = tokenizer.encode(CHAT.format(args.question)).ids, tokenizer.token_to_id(END)
        stream, times = DecodeStream(skip_special_tokens=True), []
        for token in itertools.takewhile(lambda x: x != end, model.generate(prompt, args.tokens)):
            print(stream.step(tokenizer, token) or "", end="", flush=True)
            times.append(time.perf_counter())
    print()
    if len(times) > 1:  # the first token waits for the kernels to compile
        speed = (len(times) - 1) / (times[-1] - times[0])
        print(f"{speed:.1f} tokens a second on {device.description}", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except (ValueError, cl.Error) as error:
        sys.exit(f"error: {error}")
