#!/bin/bash
# sbatch launch/train.sbatch --config RECIPE.yaml --data SHARDS --output-dir RUN
#
# One task for each GPU. Five minutes before its time is up, the job saves and goes back into the
# queue, and so it does when it is pre-empted. Activate the environment before you submit it.
#SBATCH --job-name=outrigger
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=12
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

about_job() { scontrol show job "$SLURM_JOB_ID" | grep -o "\b$1=[^ ]*"; }
preempt_time=$(about_job PreemptTime)

out_of_time=false
trap 'out_of_time=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
trap : TERM  # SLURM tells the ranks itself; this script has to outlive their save

# NCCL must see all of the node's GPUs, and --gpus-per-task would show each task only its own.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --gpu-bind=none outrigger train "$@" --resume auto &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done  # a signal interrupts `wait`
wait "$step"
status=$?

# A grace time begins with a SIGTERM that may reach only the ranks, and a job that ends within it
# counts as completed. A job that is no longer running was cancelled, or SLURM has requeued it.
preempted=false
case $(about_job PreemptTime) in "" | PreemptTime=None | "$preempt_time") ;; *) preempted=true ;; esac
if $preempted || { $out_of_time && ((status == 0)); }; then
    case $(about_job JobState) in "" | JobState=RUNNING) scontrol requeue "$SLURM_JOB_ID" || exit ;; esac
fi
exit "$status"
