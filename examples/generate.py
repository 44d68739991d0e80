"""Chats with the pretrained HuggingFaceTB/SmolLM2-135M-Instruct, whose key-value cache stays on the device.

    pip install -e '.[examples]'
    python examples/generate.py "Why is the sky blue?" --int4

Each argument is one turn of a conversation. Without any, each line of standard input is. The first run
downloads 270 MB of weights from the Hugging Face hub.
"""

import argparse
import sys
from collections.abc import Iterator

import llama
import numpy as np
from tokenizers import Tokenizer

import snaplight as sl

SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
START, END = "<|im_start|>", "<|im_end|>"  # of a turn


class Chat:
    def __init__(self, options: argparse.Namespace) -> None:
        if options.context > (most := llama.read_config(options.checkpoint)["max_position_embeddings"]):
            raise ValueError(f"--context cannot pass the model's {most} positions")
        network = llama.build(options.checkpoint, llama.Quantization(bits=4) if options.int4 else None)
        self.model = sl.compile(
            network,
            dtype=options.dtype,
            device=options.device,
            bounds={"sequence": options.chunk, "past": options.context},
            caches=llama.caches(network),
        )
        tokenizer = Tokenizer.from_file(str(llama.find_file(options.checkpoint, "tokenizer.json")))
        self.tokenizer, self.chunk, self.context = tokenizer.compile(), options.chunk, options.context
        self.waiting = self.encode(f"{START}system\n{SYSTEM}")  # tokens that the cache does not hold yet

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def next_token(self) -> int:
        """Feeds the waiting tokens, a chunk at a time, and returns the likeliest one to follow them."""
        if self.model.cached + len(self.waiting) > self.context:
            raise ValueError(f"the conversation is longer than --context, {self.context} tokens")
        while self.waiting:
            tokens, self.waiting = self.waiting[: self.chunk], self.waiting[self.chunk :]
            positions = self.model.cached + np.arange(len(tokens))
            (logits,) = self.model.run({"input_ids": np.array([tokens]), "position_ids": positions[None]})
        return int(logits.argmax())

    def reply(self, message: str, most_tokens: int) -> Iterator[str]:
        self.waiting += self.encode(f"{END}\n{START}user\n{message}{END}\n{START}assistant\n")
        stream = self.tokenizer.decode_stream()
        for _ in range(most_tokens):
            token = self.next_token()
            if token == self.tokenizer.token_to_id(END):
                return
            self.waiting = [token]
            yield stream.step(token) or ""  # a character may take several tokens


def main() -> None:
    parser = argparse.ArgumentParser(description="Chat with SmolLM2.")
    add = parser.add_argument
    add("messages", nargs="*", help="the user's turns; by default, the lines of standard input")
    add("--dtype", choices=("float16", "float32"), default="float16", help="%(default)s")
    add("--int4", action="store_true", help="quantise the weights, in groups of 32")
    add("--device", help="an OpenCL device from `snaplight devices`, or adb[:SERIAL]")
    add("--tokens", type=int, default=128, help="the most in one reply (%(default)s)")
    add("--context", type=int, default=1024, help="the most tokens in the conversation (%(default)s)")
    add("--chunk", type=int, default=64, help="the most tokens of a prompt in one run (%(default)s)")
    add("--checkpoint", default=llama.SMOLLM2, help="a folder or hub repository with the same chat format")
    options = parser.parse_args()
    try:
        chat = Chat(options)
        for message in options.messages or filter(None, map(str.strip, sys.stdin)):
            try:
                for text in chat.reply(message, options.tokens):
                    print(text, end="", flush=True)
            finally:
                print(flush=True)
    except (sl.SnaplightError, OSError, ValueError) as error:
        sys.exit(f"generate: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
