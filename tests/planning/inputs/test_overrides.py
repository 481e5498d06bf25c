"""`--json-model-override-args` applied to configs saved by transformers 4 and 5."""

import json
import shlex

import pytest

from core.api.models import Config, read_rope
from core.planning.explain.planner import run_planner
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import make_settings
from tests.planning.support import SMALL

REGISTRY = discover()
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
OLD = {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2.0}}
NEW = {"rope_parameters": {"rope_theta": 1e6, "rope_type": "linear", "factor": 2.0}}
GEMMA = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "text_config": {"num_hidden_layers": 12, "hidden_size": 64, "max_position_embeddings": 8192},
}


def rope_of(folder, overrides):
    settings = make_settings({"model_path": str(folder), "gpu": "h100", "json_model_override_args": overrides}, {})
    return read_rope(Config(run_planner(settings, REGISTRY, to_serve=False).plan.model.config), 16)


@pytest.mark.parametrize("saved", [OLD, NEW], ids=["old", "new"])
@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_theta": 500}, OLD | {"rope_theta": 500}),
        ({"rope_scaling": None}, {"rope_theta": 1e6}),
        ({"rope_scaling": YARN}, OLD | {"rope_scaling": YARN}),
        ({"rope_parameters": YARN}, OLD | {"rope_scaling": YARN}),
        ({"rope_parameters": {"type": "yarn", "factor": 4.0}}, OLD | {"rope_scaling": YARN}),
        ({"rope_parameters": {"rope_theta": 500}}, OLD | {"rope_theta": 500}),
    ],
)
def test_a_rope_override_in_either_spelling_changes_what_it_names_and_no_more(model, saved, overrides, meant):
    assert rope_of(model(SMALL | saved), overrides) == rope_of(model(SMALL | meant), {})


def test_an_override_of_text_config_keeps_its_other_keys_and_a_misplaced_one_is_moved_there(plan, model):
    def overriding(fields):
        return plan(model(GEMMA), "--gpu h100 --json-model-override-args", shlex.quote(json.dumps(fields)))

    report = overriding({"text_config": {"num_hidden_layers": 6}}).json
    assert (report["bindings"][-1]["layers"], report["context_length"]) == ([*range(6)], 8192)
    report = overriding({"num_hidden_layers": 6})
    assert "(did you mean text_config.num_hidden_layers?)" in report.refusal
    assert report.fixes == ['use --json-model-override-args {"text_config": {"num_hidden_layers": 6}}']


def test_an_override_that_breaks_the_config_is_blamed(plan, model):
    report = plan(model(SMALL), """--gpu h100 --json-model-override-args '{"hidden_size": "big"}'""")
    assert report.refusal.startswith('with --json-model-override-args, config.json: hidden_size is "big"')
    assert report.fixes == ["drop --json-model-override-args"]
