# The operator, the space service and the workers all run from this image. To add handlers:
#   FROM <this image>
#   RUN pip install --user <their dependencies>
#   COPY handlers.py .
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

# The dependencies first, in a layer that changes to the source leave alone.
COPY pyproject.toml /source/
RUN python -c "import tomllib; print(*tomllib.load(open('/source/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    | pip install --no-cache-dir --requirement /dev/stdin
COPY . /source/
RUN pip install --no-cache-dir --no-deps /source && useradd --uid 65532 --create-home --home-dir /app tuplegrid
USER 65532
WORKDIR /app
ENTRYPOINT ["tuplegrid"]
