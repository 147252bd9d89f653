"""What the service does under faults and at its limits. Everything runs on loopback, and ends by itself."""
