# From the repository's root: docker build -f docker/Dockerfile --build-arg PLATFORM=tpu -t mlm-tpu .
FROM python:3.12-slim-bookworm

# tpu, gpu or cpu
ARG PLATFORM=tpu
ENV PYTHONUNBUFFERED=1

RUN apt-get update \
    && apt-get install --yes --no-install-recommends "tini=0.19.*" \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /source
COPY pyproject.toml README.md docker/constraints.txt ./
COPY configs configs
COPY docs/config.md docs/
COPY mlm_tpu mlm_tpu
RUN if [ "$PLATFORM" = cpu ]; then package=.; else package=".[$PLATFORM]"; fi \
    && pip install --no-cache-dir --constraint constraints.txt "$package"

WORKDIR /job
# A hook may import the package that it lies in.
ENV PYTHONPATH=/job
# PID 1 ignores a signal that it has no handler for, as mlm-tpu has none while it starts.
ENTRYPOINT ["tini", "--", "mlm-tpu"]
CMD ["--help"]
