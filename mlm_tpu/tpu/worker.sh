#!/usr/bin/env bash
# The script that `mlm-tpu launch` runs on each worker.
#
#   start ARCHIVE   Unpack a bundle and train in the background, unless training is running already.
#   poll OFFSET     Print "STATE DIGEST", then the log from byte OFFSET on.
#   tail            Print the log's last lines.
#   stop            Ask training to save a checkpoint, and wait for it to exit.
#   forget          Make the next poll report `new`.
#
# Its state is in the folder mlm-tpu:
#
#   job/      the unpacked bundle
#   lock      held while training runs
#   log       training's output
#   pid       training's process id, unless it runs in Docker
#   status    training's exit status
#   stopped   exists once a stop was requested
set -euo pipefail

readonly INSTALL_FAILED_STATUS=3
readonly INTERRUPTED_STATUS=75
readonly MAX_START_WAIT_SECONDS=5
readonly MAX_STOP_WAIT_SECONDS=180

script=$(realpath "$0")
umask 077
mkdir -p mlm-tpu && cd mlm-tpu

is_running() {
    ! flock --nonblock --shared lock true
}

# The caller tests the result, which turns `set -e` off here, so each step returns its own failure.
install_packages() {
    local python_version=$1
    export PATH="$PATH:$HOME/.local/bin"
    # The TPU images' own Python is too old, so uv brings another.
    if ! command -v uv >/dev/null; then
        python3 -m pip install --quiet --user uv || return
    fi
    uv venv --quiet --allow-existing --python "$python_version" venv || return
    uv pip install --quiet --python venv/bin/python --requirement job/requirements.txt
}

train_in_docker() {
    if [[ $image == *.*/* ]]; then
        local registry=${image%%/*}
        sudo gcloud auth configure-docker --quiet "$registry" || true
    fi
    cd job
    sudo env "${variables[@]}" docker run --rm --name mlm-tpu --privileged --network host \
        "${docker_flags[@]}" --volume "$PWD:/job" --workdir /job "$image" train config.yaml
}

train_in_venv() {
    echo "Installing the packages ..."
    install_packages "$python_version" || return "$INSTALL_FAILED_STATUS"
    if [[ -e stopped ]]; then
        return "$INTERRUPTED_STATUS"
    fi
    cd job
    env "${variables[@]}" PYTHONUNBUFFERED=1 ../venv/bin/python -m mlm_tpu train config.yaml &
    echo $! >../pid
    wait $!
}

train() {
    local python_version image variables docker_flags
    # shellcheck source=/dev/null
    source job/settings.sh
    if [[ -n $image ]]; then
        train_in_docker
    else
        train_in_venv
    fi
}

start_job() {
    local archive=$1
    exec 9>lock
    if ! flock --wait "$MAX_START_WAIT_SECONDS" 9; then
        exit 0 # Training is running already.
    fi
    rm -rf job pid status stopped && mkdir job && tar -xzf "../$archive" -C job
    : >log
    # The new process inherits the lock, and outlives this connection.
    cd ..
    setsid nohup bash "$script" run </dev/null >>mlm-tpu/log 2>&1 &
}

run_job() {
    local status=0
    (train) || status=$?
    echo "$status" >status
}

job_state() {
    if [[ ! -e job/digest ]]; then
        echo new
    elif [[ -e stopped ]]; then
        echo stopped
    elif is_running; then
        echo running
    else
        cat status 2>/dev/null || echo lost
    fi
}

poll_job() {
    local offset=$1
    local state
    state=$(job_state)
    echo "$state $(cat job/digest 2>/dev/null)"
    if [[ $state != new ]]; then
        tail -c "+$((offset + 1))" log
    fi
}

send_sigterm() {
    if [[ -e pid ]]; then
        kill -TERM "$(cat pid)"
    elif [[ ! -e job/mlm_tpu ]]; then # Only a bundle for Docker lacks the package.
        sudo docker kill --signal TERM mlm-tpu
    fi
}

stop_job() {
    touch stopped
    if is_running; then
        send_sigterm || true
        # The launcher looks for the words "not ended".
        flock --wait "$MAX_STOP_WAIT_SECONDS" lock true || echo "Training has not ended on $(hostname)."
    fi
}

case $1 in
start) start_job "$2" ;;
run) run_job ;;
poll) poll_job "$2" ;;
tail) tail -n 3 log | sed "s/^/$(hostname): /" ;;
stop) stop_job ;;
forget) rm -f job/digest ;;
esac
