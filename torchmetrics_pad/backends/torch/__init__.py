"""The reference backend. It uses torch operations, so it runs on any device and under tracing."""
