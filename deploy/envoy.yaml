# Envoy on port 8080, before `kvgate picker --port 9002`. Run it with `envoy -c envoy.yaml`.
static_resources:
  listeners:
    - address:
        socket_address: {address: 127.0.0.1, port_value: 8080}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: clients
                # A reply that is not streamed is silent until its last token.
                stream_idle_timeout: 1800s
                route_config:
                  virtual_hosts:
                    - name: all
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: workers, timeout: 1800s}
                http_filters:
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: picker}
                      # Never turn this on with the cluster below: a client could then name any destination.
                      failure_mode_allow: false
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        response_body_mode: FULL_DUPLEX_STREAMED
                        response_trailer_mode: SEND
                      # Longer than a request may wait in the picker's queue.
                      message_timeout: 1800s
                      metadata_options:
                        forwarding_namespaces: {untyped: [envoy.lb.subset_hint]}
                        receiving_namespaces: {untyped: [envoy.lb]}
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: workers
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      original_dst_lb_config: {use_http_header: true, http_header_name: x-gateway-destination-endpoint}
      circuit_breakers: &limits
        thresholds: [{max_connections: 40000, max_pending_requests: 40000, max_requests: 40000}]
    - name: picker
      circuit_breakers: *limits
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          # The picker takes 200 streams on one connection.
          explicit_http_config: {http2_protocol_options: {max_concurrent_streams: 200}}
      health_checks:
        - grpc_health_check: {service_name: readiness}
          interval: 1s
          no_traffic_interval: 1s
          timeout: 1s
          healthy_threshold: 1
          unhealthy_threshold: 3
      load_assignment:
        cluster_name: picker
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 9002}
