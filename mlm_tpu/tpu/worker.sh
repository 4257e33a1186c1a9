#!/usr/bin/env bash
# What `mlm-tpu launch` runs on each worker: start ARCHIVE | poll OFFSET | tail | stop | forget.
set -euo pipefail
script=$(realpath "$0")
umask 077
mkdir -p mlm-tpu && cd mlm-tpu

is_running() { ! flock --nonblock --shared lock true; }

install() {
    export PATH="$PATH:$HOME/.local/bin"
    # The TPU images' own Python is too old, so uv brings another.
    { command -v uv >/dev/null || python3 -m pip install --quiet --user uv; } &&
        uv venv --quiet --allow-existing --python "$1" venv &&
        uv pip install --quiet --python venv/bin/python --requirement job/requirements.txt
}

train() {
    local python_version image variables docker_flags
    # shellcheck source=/dev/null
    source job/settings.sh
    if [[ -n $image ]]; then
        [[ $image != *.*/* ]] || sudo gcloud auth configure-docker --quiet "${image%%/*}" || true
        cd job
        sudo env "${variables[@]}" docker run --rm --name mlm-tpu --privileged --network host \
            "${docker_flags[@]}" --volume "$PWD:/job" --workdir /job "$image" train config.yaml
    else
        echo "Installing the packages ..."
        install "$python_version" || return 3
        [[ ! -e stopped ]] || return 75
        cd job
        env "${variables[@]}" PYTHONUNBUFFERED=1 ../venv/bin/python -m mlm_tpu train config.yaml &
        echo $! >../pid
        wait $!
    fi
}

case $1 in
start)
    exec 9>lock
    flock --wait 5 9 || exit 0 # It runs already.
    rm -rf job pid status stopped && mkdir job && tar -xzf "../$2" -C job
    : >log
    # The lock goes with the new process, which outlives this connection.
    cd ..
    setsid nohup bash "$script" run </dev/null >>mlm-tpu/log 2>&1 &
    ;;
run)
    status=0
    (train) || status=$?
    echo "$status" >status
    ;;
poll) # One line of state and the job's digest, then the log from byte OFFSET on.
    if [[ ! -e job/digest ]]; then state=new
    elif [[ -e stopped ]]; then state=stopped
    elif is_running; then state=running
    else state=$(cat status 2>/dev/null || echo lost)
    fi
    echo "$state $(cat job/digest 2>/dev/null)"
    [[ $state == new ]] || tail -c "+$(($2 + 1))" log
    ;;
tail) tail -n 3 log | sed "s/^/$(hostname): /" ;;
stop)
    touch stopped
    if is_running; then
        if [[ -e pid ]]; then kill -TERM "$(cat pid)"; elif [[ ! -e job/mlm_tpu ]]; then sudo docker kill --signal TERM mlm-tpu; fi || true
        flock --wait 180 lock true || echo "Training has not ended on $(hostname)."
    fi
    ;;
forget) rm -f job/digest ;;
esac
