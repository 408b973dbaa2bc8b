FROM python:3.15-slim
RUN apt-get update && apt-get install -y --no-install-recommends bubblewrap && rm -rf /var/lib/apt/lists
COPY . /source
RUN pip install --no-cache-dir --only-binary :all: --constraint /source/constraints.txt /source && rm -rf /source
USER daemon
