"""Runs launch plans on TVM's RPC server, directly or through its tracker."""
