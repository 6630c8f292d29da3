//! The gRPC control plane.

use kvgate_protocol::shim::{DescribeRequest, Description, Shim};
use tonic::{Request, Response, Status};

pub(crate) struct Control(pub(crate) Description);

#[tonic::async_trait]
impl Shim for Control {
    async fn describe(&self, _: Request<DescribeRequest>) -> Result<Response<Description>, Status> {
        Ok(Response::new(self.0.clone()))
    }
}
