"""The edge between a pipeline that its owner may edit, and the packed networks, which never change."""
