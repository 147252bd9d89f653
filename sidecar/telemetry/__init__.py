"""What the service says about itself: metrics, logs and traces, with secrets kept out."""
