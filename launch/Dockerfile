# The image for launch.gke. From the checkout: docker build -f launch/Dockerfile -t IMAGE .
FROM python:3.14-slim
WORKDIR /jaxmtp
COPY pyproject.toml README.md ./
COPY jaxmtp jaxmtp
COPY configs configs
RUN pip install --no-cache-dir --editable '.[gcs]' 'jax[tpu]'
ENTRYPOINT ["python", "-u", "-m", "jaxmtp.main"]
