"""Storing saved replies, and FastDeploy's store."""
