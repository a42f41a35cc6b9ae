from nmt_core.models.averaging import get_checkpoint_directory
from nmt_core.models.serialization import ModelBundle, TextConfig
from nmt_core.training.hooks.averaging import CheckpointRetentionHook


def test_pruning_checkpoints_keeps_user_files(tmp_path, tiny_model, subwords):
    bundle = ModelBundle(tiny_model(len(subwords)), TextConfig(subwords, "en", "de", 9))
    annotated, pruned, retained = (get_checkpoint_directory(tmp_path, step) for step in (1, 2, 3))
    for directory in (annotated, pruned, retained):
        bundle.save(directory)
    (annotated / "notes.txt").write_text("user data")
    hook = CheckpointRetentionHook(bundle, tmp_path, k=1)
    hook.scores = {3: 20.0}
    hook.on_save()
    assert [path.name for path in annotated.iterdir()] == ["notes.txt"]
    assert not pruned.exists()
    assert ModelBundle.load(retained).text.tgt_lang == "de"
