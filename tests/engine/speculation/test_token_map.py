"""Tests `--speculative-token-map`, which limits a draft model's vocabulary."""

from pathlib import Path

import pytest
import torch

from core.engine.speculation import token_map
from core.engine.speculation.extension import Draft
from core.errors import CheckpointError
from core.layers.groups import Group
from core.testing.drafts import CHAIN, TREE, VOCAB, prompt
from core.testing.models import assert_matches, generate, greedy, plan_for

HOT = [9, 1, 2, 4, 7, 8, 11]


@pytest.mark.parametrize(("name", "flags"), [("mtp", CHAIN), ("eagle", TREE | {"tp_size": 2})])
def test_the_draft_scores_only_the_listed_tokens_and_the_output_is_unchanged(name, flags, pair, tmp_path, monkeypatch):
    torch.save(HOT, path := tmp_path / "hot.pt")
    made, logits, drafted, compute, to_target = pair(name), [], set(), Draft.logits, Draft.target_tokens
    monkeypatch.setattr(Draft, "logits", lambda *args: logits.append(own := compute(*args)) or own)
    monkeypatch.setattr(
        Draft, "target_tokens", lambda *args: drafted.update((own := to_target(*args)).flatten().tolist()) or own
    )
    plan = plan_for(made.folder, **made.flags, **flags, speculative_token_map=str(path))
    (output,) = generate(plan, [prompt(8)], greedy(8))
    assert_matches(made.target, prompt(8), output)
    expected = made.draft.next_logits(prompt(8) + output.token_ids[:1])[sorted(HOT)]
    torch.testing.assert_close(logits[0][0, 0], expected, atol=1e-4, rtol=1e-4)
    assert drafted and drafted <= set(HOT)


def test_the_draft_reads_the_head_that_a_weight_update_brings(pair, tmp_path, monkeypatch):
    torch.save(HOT, path := tmp_path / "hot.pt")
    made, logits, compute = pair("eagle"), [], Draft.logits
    monkeypatch.setattr(token_map, "_FEATURES_AT_ONCE", 24)
    monkeypatch.setattr(Draft, "logits", lambda *args: logits.append(own := compute(*args)) or own)
    engine = made.engine(**CHAIN, speculative_token_map=str(path), max_total_tokens=256)
    engine.update_weights({"lm_head.weight": -made.target.lm_head.weight})
    (output,) = engine.generate([prompt(8)], greedy(3))
    expected = -made.draft.next_logits(prompt(8) + output.token_ids[:1])[sorted(HOT)]
    torch.testing.assert_close(logits[0][0, 0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["ngram", "eagle3"])
def test_it_has_no_effect_without_a_draft_that_uses_the_targets_head(name, pair):
    assert plan_for(pair(name).folder, **pair(name).flags, speculative_token_map="hot.pt").speculation.token_map is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([1, VOCAB], "outside"),
        ([-1, 2], "outside"),
        ([3, 3], "2 or more"),
        ([0.5, 1], "flat"),
        ({"a": 1}, "not a list"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(content, cause, tmp_path):
    torch.save(content, path := tmp_path / "hot.pt")
    with pytest.raises(CheckpointError, match=cause):
        token_map.read_token_map(str(path), VOCAB, 2, Group())


def test_no_code_in_the_file_is_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save(Touches(), path := tmp_path / "hot.pt")
    with pytest.raises(CheckpointError, match="not a list"):
        token_map.read_token_map(str(path), VOCAB, 1, Group())
    assert not (tmp_path / "ran").exists()


def test_a_name_may_be_on_the_hub_and_a_missing_file_keeps_the_whole_vocabulary(tmp_path, monkeypatch):
    torch.save(torch.tensor(HOT), path := tmp_path / "hot.pt")
    monkeypatch.setattr(token_map, "hf_hub_download", lambda *asked: {("acme/maps", "hot.pt"): path}[asked])
    assert token_map.read_token_map("acme/maps/hot.pt", VOCAB, 1, Group()).tolist() == sorted(HOT)
    for missing in ("acme/maps/cold.pt", str(tmp_path / "cold.pt")):
        assert token_map.read_token_map(missing, VOCAB, 1, Group()) is None
