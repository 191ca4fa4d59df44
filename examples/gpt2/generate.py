"""Continues a prompt greedily, and compares the tokens with those of `transformers`."""

import sys

from model import GPT2, arguments, pretrained, reference_tokens

if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--prompt", default="The hardest part of writing a GPU kernel is")
    parser.add_argument("--tokens", type=int, default=12, help="how many to add")
    flags = parser.parse_args()
    original, tokenizer = pretrained(flags)
    prompt = tokenizer.encode(flags.prompt)
    expected = reference_tokens(original, prompt, flags.tokens)

    tokens = GPT2(original).cuda().generate(prompt, flags.tokens)
    print(tokenizer.decode(tokens))
    print("tokens:", *tokens)
    if tokens != expected:
        sys.exit(f"transformers gives other tokens: {expected}")
    print("transformers gives the same tokens")
