"""Builds on Ray: workers write parts, then join them. The driver sees counts and checksums."""
