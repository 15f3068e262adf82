"""The keys that Lingvo's users type, and ours for them."""

from __future__ import annotations

from tokenmill.core.errors import ConfigError

_SAME = {
    "input.batch_size": "data.batch_size",
    "task.random_seed": "seed",
    "task.train.learning_rate": "train.lr",
    "task.train.max_steps": "train.steps",
    "task.train.clip_gradient_norm_to_value": "train.clip_norm",
    "task.train.l1_regularizer_weight": "train.l1",
    "task.train.l2_regularizer_weight": "train.l2",
    "task.train.optimizer.beta1": "train.beta1",
    "task.train.optimizer.beta2": "train.beta2",
    "task.train.optimizer.epsilon": "train.epsilon",
    "task.train.bprop_variable_filter": "train.train_only",
    "task.train.bprop_variable_exclusion": "train.freeze",
    "task.train.save_interval_seconds": "train.checkpoint_seconds",
    "task.train.save_interval_steps": "train.checkpoint_every",
    "task.train.save_max_to_keep": "train.keep_checkpoints",
    "task.train.summary_interval_steps": "train.log_every",
    "task.train.early_stop.window": "train.early_stop_steps",
    "task.train.early_stop.tolerance": "train.early_stop_tolerance",
    "task.train.ema_decay": "theta.ema_decay",
    "task.train.vn_std": "theta.noise_scale",
    "task.train.vn_start_step": "theta.noise_start_step",
}

# By prefix. Their values mean something else here, so the user has to look.
_DIFFERENT = {
    "input.file_pattern": "data.train, a corpus that `tokenmill preprocess` made",
    "input.bucket_batch_limit": "data.batch_size, one number",
    "input.bucket_upper_bound": "data.seq_length, one number",
    "input.file_random_seed": "seed",
    "task.eval.samples_per_summary": "train.eval_batches, which counts batches",
    "task.fprop_dtype": "train.precision",
    "task.params_init": "model.init",
    "task.vn": "theta.noise_scale and the other theta.noise_* keys",
    "task.train.lr_schedule": "train.schedule, train.warmup_steps and train.decay_steps",
    "task.train.optimizer": "train.optimizer",
    "task.train.init_from_checkpoint_rules": "model.init_from",
}


def own_key(key: str, known: set[str]) -> str:
    """Our key for `key`, which may be Lingvo's. `known` are the keys of the experiment's tasks."""
    section, _, rest = key.partition(".")
    if section not in ("task", "input") or any(x.partition(".")[0] == section for x in known):
        return key
    if section == "input" and "data.bucket_upper_bound" in known:  # It reads records.
        return {"file_pattern": "data.train", "file_random_seed": "seed"}.get(rest, f"data.{rest}")
    if key in _SAME:
        return _SAME[key]
    for prefix, ours in _DIFFERENT.items():
        if key.startswith(prefix):
            raise ConfigError(f"{key} is Lingvo's key. Set {ours}.")
    return f"data.{rest}" if section == "input" else rest if rest else key
