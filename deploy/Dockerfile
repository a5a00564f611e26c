# From the clone's root: docker build --file deploy/Dockerfile --tag rowcall:local .
FROM python:3.13-slim
ARG EXTRAS=sklearn,traces
COPY pyproject.toml README.md /src/
COPY src /src/src
RUN pip install --no-cache-dir "/src[${EXTRAS}]"
# Put your own models here.
COPY examples/digits.onnx /models/
ENV ROWCALL_MODELS=/models ROWCALL_HOST=0.0.0.0 ROWCALL_LOG_FORMAT=json
USER 65534
EXPOSE 8000
ENTRYPOINT ["rowcall", "serve"]
