"""Notes on a config that tracekit wrote."""

from tracekit.vocabulary.notes.note import NoteKind

WROTE = NoteKind("Wrote {path}.")
HOLDS_FIX = NoteKind("The config is written for this fix: {fix}.")

# These say what the written config was made from.
FROM_ORIGINAL = NoteKind("It is made from {path}, which the job read<, and where {key} has been edited since>.")
FROM_RECORDED_COPY = NoteKind(
    "It is made from the recording's copy of {path}, which lacks any key or password that the original has."
)
ORIGINAL_DIFFERS = NoteKind("The file at that path now has another {key}, so it is not the one that the job ran with.")
FROM_RECORDED_DICTIONARY = NoteKind(
    "The script passes its config as a dictionary, not as a file: load this file there, or make the same edits. "
    "The recording's copy lacks any key or password that the original has."
)
FROM_RECORDED_VALUES = NoteKind(
    'It is made from the values that the job ran with, since the recording lacks your own config. Any "auto" and '
    "the monitor blocks (wandb, tensorboard and the like) were lost: give your file beside the capture to keep them."
)
FROM_LOG = NoteKind(
    'It is made from the config that the log prints, where any "auto" is already filled in: give your file beside '
    "the capture to have that edited instead."
)
HAND_IT_OVER = NoteKind("If the job has no config file yet, give it this one: {how}.")
AUTO_RESTORED = NoteKind('The values that the Trainer takes from its arguments are set to "auto" again.')
RAN_WITH_ANOTHER_VALUE = NoteKind(
    "The job ran with {key} = {ran}, where your config has {given}. If the script sets it, edit the script too."
)

# These say what else was changed in it.
REMOVED = NoteKind("Removed {key}, which needs {needs}.")
WHOLE_OFFLOAD = NoteKind("Removed offload_optimizer.ratio: the prediction is for offloading all of the state.")
DORMANT_OFFLOAD = NoteKind(
    "Removed {block}: it did nothing under stage {present}, and would take effect under stage {stage}."
)
NVME_NEEDS_STAGE_3 = NoteKind('Set offload_optimizer.device to "cpu": only stage 3 offloads to NVMe.')
LIVE_PARAMETERS = NoteKind("Set stage3_max_live_parameters to {count:elements}, to go with the reuse distance.")
ALSO_SET = NoteKind("Set {key} to {value}, which this {by} needs after the change.")
UNTESTED_OPTIMIZER = NoteKind(
    "Added zero_allow_untested_optimizer, without which ZeRO refuses all but Adam, Adagrad and Lion. ZeRO steps flat "
    "slices of the weights, which changes an optimizer that works tensor by tensor, such as LAMB or Adafactor."
)
GATHERS_ON_SAVE = NoteKind(
    "Added stage3_gather_16bit_weights_on_model_save, without which stage 3 saves no weights. Every rank must call "
    "{call}: the model's own state_dict() now holds empty tensors."
)
SAVES_SHARDS = NoteKind(
    "Under stage 3, Lightning saves a checkpoint as shards: join them with "
    "convert_zero_checkpoint_to_fp32_state_dict. The model's own state_dict() now holds empty tensors."
)

# These say what the config does not decide. `size` and `steps` are values, or multiples such as "2x".
EDIT_TRAINER_BATCH = NoteKind(
    "The Trainer's arguments decide the batch: set< per_device_train_batch_size to {size}><{both}>"
    "< gradient_accumulation_steps to {steps}>."
)
EDIT_LOADER = NoteKind(
    "The config does not resize a loader that the script builds: set its batch_size to {size}, or the memory stays "
    "as it is and the global batch changes."
)
EDIT_UNKNOWN_LOADER = NoteKind(
    "The config does not resize a loader that the script builds: set its batch_size (in the Trainer, "
    "per_device_train_batch_size) to {size}, or the memory stays as it is and the global batch changes."
)
EDIT_ACCELERATOR_STEPS = NoteKind(
    'The accumulation is "auto": set gradient_accumulation_steps to {steps} in Accelerator(), or in accelerate launch.'
)
EDIT_LIGHTNING_STEPS = NoteKind(
    "Lightning's Trainer refuses gradient_accumulation_steps in a config: set accumulate_grad_batches to {steps}."
)
STEPS_CHANGE = NoteKind("The accumulation changes: scale any limit or schedule that counts micro-batches.")
EDIT_UNKNOWN_STEPS = NoteKind(
    "The accumulation changes to {steps}. If a Trainer runs the job, set that in its arguments too."
)
STEPS_MAY_NOT_DIVIDE = NoteKind(
    "The capture shows an accumulation of {seen}. If that is the job's, no whole number keeps the global batch."
)
LAUNCH_ON = NoteKind("Launch the job on {ranks:plural rank}.")
RANKS_TAKEN_AS_PRESENT = NoteKind(
    "The input does not show how many ranks the job ran on. The global batch is kept only if that was {ranks} too."
)
RANKS_INFERRED = NoteKind("The global batch is kept only if the job ran on {ranks:plural rank}, which is inferred.")
ACCUMULATION_NOT_PREDICTED = NoteKind(
    "Keeping the global batch takes accumulation, which holds gradients through the passes, and the prediction "
    "leaves out an accumulation of {steps}."
)
NEEDS_CPU_ADAM = NoteKind(
    "The script builds the optimizer, and offload refuses torch's own: build deepspeed.ops.adam.DeepSpeedCPUAdam "
    "there instead. To keep another kind, or to resume from its state, set zero_force_ds_cpu_optimizer to false."
)
KEEPS_ITS_OPTIMIZER = NoteKind(
    "Set zero_force_ds_cpu_optimizer to false, or accelerate would swap any optimizer for DeepSpeedCPUAdam, which "
    "cannot resume from its state. For a new run of Adam remove the key: that one is faster, as predicted."
)
SLOW_HOST_OPTIMIZER = NoteKind(
    "Because of {key}, the present optimizer now steps on the host. It must be able to, and DeepSpeedCPUAdam is faster."
)
DROP_CPU_ADAM = NoteKind(
    "If the script builds DeepSpeedCPUAdam, build FusedAdam or torch.optim.AdamW instead: it cannot step on the GPU."
)
OLD_CHECKPOINTS = NoteKind(
    "DeepSpeed cannot resume from the job's earlier checkpoints as they are, since they are sharded otherwise."
)
OTHER_SUB_GROUPS = NoteKind(
    "DeepSpeed cannot resume from the job's earlier checkpoints as they are, since sub_group_size has changed."
)
DO_ELSEWHERE = NoteKind("A DeepSpeed config cannot do this part: {fix}.")
SET_ELSEWHERE = NoteKind("A DeepSpeed config cannot hold {settings}: set that in the job.")
