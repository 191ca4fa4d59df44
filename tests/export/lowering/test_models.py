"""Stock models of transformers. Set TILEWRIGHT_TEST_MODELS to try other types of model."""

import os

import pytest
import torch

transformers = pytest.importorskip("transformers", "5.3")

import tilewright as tw  # noqa: E402
from tests.conftest import ON_GPU  # noqa: E402
from tests.export.lowering.checked import Checked  # noqa: E402
from tilewright.transformers import Decoder  # noqa: E402

pytestmark = pytest.mark.any_triton

DEVICE = "cuda" if ON_GPU else "cpu"
KINDS = os.environ.get("TILEWRIGHT_TEST_MODELS", "llama qwen3 qwen3_moe gpt2 bert").split()
SMALL = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 6}
SMALL |= {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
SMALL |= {"moe_intermediate_size": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@pytest.fixture(autouse=True)
def _without_autograd():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def stock(kind, **options):
    config = transformers.CONFIG_MAPPING[kind]
    known = config().to_dict().keys() | config.attribute_map.keys()
    config = config(**{k: v for k, v in SMALL.items() if k in known})
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    auto = transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM
    model = auto.from_config(config, **options).eval()
    for each in model.parameters():  # a bias starts as zeros, and a norm as ones
        each += torch.randn_like(each) / 8
    return model


def tokens(*shape):
    return torch.randint(3, SMALL["vocab_size"], shape)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_stock_model_needs_no_callback(kind, tmp_path):
    model, dynamic = stock(kind), {"input_ids": [range(1, 9), range(2, 100)]}
    options = {"dynamic": dynamic, "target": DEVICE, "path": tmp_path, "callbacks": False}
    exported = tw.export(model, (tokens(1, 5),), graph=True, **options)
    library = tw.load(exported)
    assert not exported.callbacks and not exported.limits
    for ids in tokens(1, 2), tokens(3, 37):
        ours, theirs = library(ids.to(DEVICE)), model(ids)
        assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
        for name in (name for name, value in theirs.items() if torch.is_tensor(value)):
            assert_close(ours[name].cpu(), theirs[name])
    if not ON_GPU:  # where a failed assertion ends the process's use of the device
        with pytest.raises(tw.TilewrightError, match="an index is out of bounds"):
            library(tokens(1, 2) + SMALL["vocab_size"])


def test_sizes_that_vary_apart_may_all_be_one(tmp_path):
    def arguments(length):
        ids, is_early = tokens(2, length), torch.arange(length).repeat(2, 1) < length / 2
        return {"input_ids": ids, "attention_mask": is_early.long(), "token_type_ids": ids % 2}

    model, options = stock("bert"), {"target": "cpu", "path": tmp_path, "callbacks": False}
    dynamic = {name: [1] for name in arguments(1)}
    library = tw.load(tw.export(model, (), arguments(5), dynamic=dynamic, **options))
    for given in arguments(1), arguments(9):
        assert_close(library(**given)[0], model(**given)[0])


def test_a_decoder_is_clean_with_the_kernels_of_a_gpu(cuda):
    """It starts from one token, whose path must not lend the others its kernels."""
    model, text, mask = stock("llama"), tokens(2, 12), torch.ones(2, 12)
    mask[0, :2], sizes = 0, {1: ("length", range(1, 9))}
    dynamic = {"input_ids": sizes, "attention_mask": sizes}
    example = tokens(2, 1), torch.ones(2, 1)
    library, end = Checked(Decoder(model, 2, 300), *example, dynamic=dynamic), 0
    for length in 4, 1, 3, 1:
        new = slice(end, end := end + length)
        logits = library(text[:, new].clone(), mask[:, new].clone())
        assert_close(logits[0], model(text[:1, 2:end]).logits[0, -1])
        assert_close(logits[1], model(text[1:, :end]).logits[0, -1])


def test_an_error_names_the_module_and_the_line_and_keeps_the_earlier_export(tmp_path):
    earlier = tw.export(torch.t, (torch.zeros(2, 2),), target="cpu", path=tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for model, where in (
        (stock("gpt2").train(), "GPT2LMHeadModel.transformer.drop"),
        (stock("mixtral", experts_implementation="eager"), r"model.layers.0.\w+.experts"),
    ):
        with pytest.raises(tw.UnsupportedError, match=rf"{where}`.* from {__file__}:\d+"):
            tw.export(model, (tokens(1, 3),), target="cpu", path=earlier, callbacks=False)
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_a_decoder_refuses_what_it_has_no_room_for():
    decoder = Decoder(stock("gpt2"), 2, 4)
    decoder(tokens(2, 3))
    for ids, message in (tokens(3, 1), "1 to 2 sequences"), (tokens(2, 2), "holds 4 tokens"):
        with pytest.raises(tw.UsageError, match=message):
            decoder(ids)
    assert decoder.position == 3
