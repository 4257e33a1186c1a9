# From the repository's root: docker build -f docker/Dockerfile --build-arg PLATFORM=tpu -t mlm-tpu .
FROM python:3.12-slim-bookworm

# tpu, gpu or cpu
ARG PLATFORM=tpu
ENV PYTHONUNBUFFERED=1

WORKDIR /source
COPY pyproject.toml README.md docker/constraints.txt ./
COPY configs configs
COPY mlm_tpu mlm_tpu
RUN if [ "$PLATFORM" = cpu ]; then package=.; else package=".[$PLATFORM]"; fi \
    && pip install --no-cache-dir --constraint constraints.txt "$package"

WORKDIR /job
ENTRYPOINT ["mlm-tpu"]
CMD ["--help"]
