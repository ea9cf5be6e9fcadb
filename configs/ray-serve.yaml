# For `serve run`, and for the serveConfigV2 of KubeRay's RayService. docs/serving.md explains both.
http_options:
  host: 127.0.0.1  # 0.0.0.0 to let other machines in, as in Kubernetes
  port: 7860
logging_config:
  enable_access_log: false  # sdfast writes its own
applications:
  - name: sdfast
    route_prefix: /
    import_path: sdfast.server.cluster.application:build
    args:  # model, replicas, no_auth, and any option of Engine.load
      model: sd15
      preset: live
