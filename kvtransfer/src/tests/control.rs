//! The control address, at which a gateway with no RDMA device reaches a lender.

use super::*;
use crate::lease::ControlAddress;

async fn a_dialer_needs_nothing_but_tcp(kind: TransportKind) {
    let lender = TestNode::new(kind);
    let reader = TestNode::with(kind, |config| config.report_to_lender = true);
    // The gateway's verbs cannot start, and no UCX listens on port 1.
    let gateway = Dialer::new(LinkConfig { rdma_device: Some("none".into()), ..link_config(kind) });
    let address: Address = format!("{kind}://127.0.0.1:1").parse().unwrap();
    let for_gateway = |ticket: &Ticket| Ticket { address: address.clone(), ..ticket.clone() };

    gateway.release(&for_gateway(&lender.lend(2, 1).await)).await.unwrap();
    assert_eq!(lender.ledger.snapshot().leases_open, 0);
    let ticket = lender.lend(2, 1).await;
    let control =
        Ticket { address: ticket.control.unwrap().address_on(&address), ..ticket.clone() };
    let claimed_there = TestNode::new(TransportKind::Tcp).fetch(&control, 1).await;
    assert!(matches!(claimed_there, Err(TransferError::Refused(Refusal::Malformed))));

    let ticket = lender.lend(2, 1).await;
    reader.fetch(&ticket, 1).await.unwrap();
    let record = async || gateway.record_of(&for_gateway(&ticket)).await.unwrap().ok_or("none");
    assert!(eventually(record).await.is_ok());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs UCX"]
async fn a_dialer_reaches_a_lender_on_ucx_without_ucx() {
    a_dialer_needs_nothing_but_tcp(TransportKind::Ucx).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the RDMA VM"]
async fn rdma_vm_a_dialer_reaches_a_lender_on_verbs_without_a_device() {
    a_dialer_needs_nothing_but_tcp(TransportKind::Verbs).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_control_address_that_refuses_or_stays_silent_is_passed_over() {
    let lender = TestNode::new(TransportKind::Quic);
    let gateway =
        Dialer::new(LinkConfig { call_timeout: 2 * TEST_TIMEOUT, ..LinkConfig::default() });
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for port in [1, silent.local_addr().unwrap().port()] {
        let control = Some(ControlAddress { port, tls: false });
        let ticket = Ticket { control, ..lender.lend(2, 1).await };
        tokio::time::timeout(TEST_TIMEOUT, gateway.release(&ticket)).await.unwrap().unwrap();
        assert_eq!(lender.ledger.snapshot().leases_open, 0);
    }
}
