"""Faults in the weight formats and KV layouts of outside plugins, which pass without them."""

import pytest

from core.testing import assert_verified, verify
from tests.testing.planted import failures

FLOAT32 = "dtype=float32,kv_dtype=float32"
KEYS = "rotated(normed(k, transform, 1), positions, transform)"
MOVE = "self.pool[destinations] = self.pool[sources]"
ONE_BY_ONE = "for source, to in zip(sources, destinations):\n            self.pool[to] = self.pool[source]"
WITHOUT_BACKEND = "[backend, layout]", "[layout]"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (KEYS, "normed(k, transform, 1)", "write of {} omits the rotation"),
        (KEYS, "rotated(k, positions, transform)", "write of {} omits the QK norm"),
        ("if transform.norms_values:", "if False:", "write of {} omits the value norm"),
        ("normed(k, transform, 1)", "normed(k, transform, 0)", "write of {} gets the QK norm of what it stores wrong"),
        ("1), positions,", "1), positions % 2048,", "write of {} gets the rotation of what it stores wrong"),
        ("normed(q, transform, 0)", "q", "write of {} gets the QK norm of the queries wrong"),
        ("rotated(heads, positions, transform)", "heads", "transform_queries of {} gets the rotation wrong"),
        (MOVE, "pass", "move of {} does nothing"),
        (MOVE, "self.pool[destinations, 0] = self.pool[sources, 0]", "move of {} must copy all that a slot holds"),
        (MOVE, ONE_BY_ONE, "read before it writes"),
        ("need: 2 * need", "need: need", "bytes_per_token of {} is too small: it says 64, but a token takes 128"),
    ],
)
def test_a_fault_in_a_layout_is_found_through_the_backend_that_reads_it(one_file_plugin, old, new, cause):
    name = one_file_plugin("joined_layout.py", old, new)
    assert cause.format(f"the KV layout {name}") in failures(name, case=FLOAT32)[1].message


def test_slots_truncated_to_16_bits_are_found_even_if_writing_and_reading_agree(one_file_plugin):
    _, first = failures(one_file_plugin("joined_layout.py", "pool[slots]", "pool[slots % 32768]"))
    assert "only for slots past 32,767" in first.message


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("rotated(latents[:, -rope_dim:], angles)", "latents[:, -rope_dim:]", "omits the rotation"),
        ("angles[:, None])", "angles[:1, None])", "gets the rotation of the queries wrong"),
        ("rms_norm(latent, weight.shape, weight, transform.norm_eps)", "latent", "omits the latent norm"),
        ("weight, transform.norm_eps)", "weight, max(transform.norm_eps, 9))", "gets the latent norm of what it"),
        ("self.slots[destinations] = self.slots[sources]", "pass", "does nothing"),
        ("(need.latent_dim + need.rope_dim) *", "need.latent_dim *", "is too small"),
    ],
)
def test_a_fault_in_a_layout_that_comes_alone(one_file_plugin, old, new, cause):
    name = one_file_plugin("latent_layout.py", old, new)
    assert f"the KV layout {name} {cause}" in failures(name, case=FLOAT32)[1].message


def test_a_layout_that_nothing_can_read_is_checked_as_far_as_it_can_be_and_the_report_says_so(one_file_plugin):
    (report,) = verify(one_file_plugin("joined_layout.py", *WITHOUT_BACKEND), case=FLOAT32)
    assert not report.failed and "no installed backend reads this layout" in str(report)
    name = one_file_plugin("joined_layout.py", *WITHOUT_BACKEND, KEYS, "k")
    assert "omits the rotation" in failures(name, case=FLOAT32)[1].message


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("packed & 15, packed >> 4", "packed >> 4, packed & 15"),
        (".float() - 8", ".float() - 7"),
        ('"scales": scales}', '"scales": scales * 7 / 8}'),
        ('"scales": scales}', '"scales": 1 / scales}'),
        ("scales.repeat_interleave(32, dim=1)", "scales.repeat(1, 32)"),
        ('"scales": scales}', '"scale": scales}'),
    ],
)
def test_quantize_and_dequantize_disagree(one_file_plugin, old, new):
    _, first = failures(name := one_file_plugin("int4_format.py", old, new), case="")
    assert f"quantize and dequantize of the weight format {name} disagree" in first.message


@pytest.mark.parametrize(
    "edits", [("LARGEST = 7", "LARGEST = 1"), (".round()", ".floor().clamp(min=-8)")], ids=["ternary", "rounded down"]
)
def test_a_format_that_is_only_coarse_passes(one_file_plugin, edits):
    assert_verified(one_file_plugin("int4_format.py", *edits), case="")


@pytest.mark.parametrize(
    ("file", "kind"), [("int4_format.py", "format"), ("joined_layout.py", "attention"), ("latent_layout.py", "layout")]
)
def test_a_sound_plugin_passes_under_the_name_of_its_distribution(one_file_plugin, file, kind):
    name = one_file_plugin(file)
    (report,) = verify(f"core-{name}", case="" if kind == "layout" else None)
    assert report.backend == f"{kind}:{name}" and report.ran and not report.failed


def test_the_command_fails_a_format_that_a_named_backend_brings_but_does_not_read(one_file_plugin, core):
    backend = (
        '[QuantBackend(name=f"{__name__}_gemm", priority=-1, factory="core.backends.torch.linear:make_kernel", offers=['
        'Offer(device=ANY, dtype="float32", weight_format="unquantized", rows=8, columns=8)]),'
    )
    imports = "import TensorSpec", "import ANY, Offer, QuantBackend, TensorSpec"
    name = one_file_plugin("int4_format.py", *imports, "return [", f"return {backend}", "() - 8", "() - 7")
    status, output, _ = core("verify --device cpu --jobs 1", f"{name}_gemm")
    assert status == 1 and f"quant:{name}_gemm: 2 cases passed" in output and f"core verify format:{name} " in output


WITH_BUFFERS = (
    *("KVLayout, LatentKVCache", "KVBuffer, KVLayout, LatentKVCache"),
    *('variants={"mla"},', 'variants={"mla"}, has_buffers=True,'),
    *("    def move(", '    def buffers(self):\n        return [KVBuffer("all", self.latents)]\n\n    def move('),
)


@pytest.mark.parametrize(
    ("buffers", "cause"),
    [
        ("[]", "leaves out some of what a page holds"),
        ('[KVBuffer("all", self.slots)]', "with a row for each page"),
        ('[KVBuffer("all", self.latents.clone())]', "must give views of the cache's own memory"),
        ('[KVBuffer("all", self.latents, 2)]', "does not have the need's kv_heads"),
    ],
)
def test_a_fault_in_a_layouts_buffers_is_found(one_file_plugin, buffers, cause):
    name = one_file_plugin("latent_layout.py", *WITH_BUFFERS, '[KVBuffer("all", self.latents)]', buffers)
    assert cause in failures(name, case=FLOAT32)[1].message


STORE = "self.pool[slots, 0], self.pool[slots, 1] = keys, values"
WITH_OFFERS = (
    'variants={"gqa"},',
    'variants={"gqa"}, offers=[Offer(rope="none"), Offer(rope="partial", rotary_dim=ANY)],',
    "    def move(",
    f"    def store(self, keys, values, slots):\n        {STORE}\n\n    def move(",
    "def rotated(x, positions, transform):",
    "def rotated(x, positions, transform):\n"
    "    if (width := transform.cos_sin.shape[1]) < x.shape[-1]:\n"
    "        return torch.cat([rotated(x[..., :width], positions, transform), x[..., width:]], dim=-1)",
)


def test_a_layout_that_offers_store_and_partial_rope_is_checked_on_both(one_file_plugin):
    (report,) = verify(one_file_plugin("joined_layout.py", *WITH_OFFERS), case=FLOAT32)
    passed = {claim.name for claim in report.offers[0].claims if claim.status == "passed"}
    assert not report.failed and {"cache read back: store", "cache read back: QK norm, partial RoPE"} <= passed


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("def store(", "def other(", "Cache has no store method"),
        (STORE, "pass", "store of {} does nothing"),
        ("= keys, values", "= values, keys", "store of {} must cache keys and values as they are"),
        ("= keys, values", "= keys, values.as_strided(keys.shape, keys.stride())", "whatever their strides"),
        ("= keys, values", "= keys, values; keys.zero_()", "store modified the keys or values"),
        ("x[..., width:]]", "x[..., width:] * 0]", "{} with partial RoPE gets the rotation of the queries wrong"),
    ],
)
def test_a_fault_in_store_or_in_partial_rope_is_found(one_file_plugin, old, new, cause):
    name = one_file_plugin("joined_layout.py", *WITH_OFFERS, old, new)
    assert cause.format(f"the KV layout {name}") in failures(name, case=FLOAT32)[1].message
